"""What every package may use: errors, time, retries, stored-format versions, kernels, jobs and logs."""
