"""What every package may use: errors, time, the retry policy, stored-format versions, kernels, jobs and logs."""
