"""The autoscaler: works out how many collectors a run can use."""
