from defend.cli import main

main()
