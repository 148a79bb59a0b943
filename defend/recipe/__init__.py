"""From a recipe file to jobs whose model and data are known to fit each other."""
