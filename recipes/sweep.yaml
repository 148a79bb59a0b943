# wandb sweep recipes/sweep.yaml, then the `wandb agent` command that it prints
project: defend
program: defend
method: grid
# Chosen on the validation split. Every run is probed and audited at one ε, so that they compare.
metric:
  name: validation_robust_accuracy
  goal: maximize
parameters:
  objective.alpha:
    values: [0.25, 0.5, 0.75]
  objective.eps:
    values: [0.1, 0.2, 0.3]
command:
  - ${program}
  - train
  - goodfellow
  - evaluate.eps=0.1
  - ${args_no_hyphens}
