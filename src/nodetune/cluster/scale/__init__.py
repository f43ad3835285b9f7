"""Says how many replicas a GPU workload needs.

There are two rules: `scaling` judges by the GPUs' utilization, and `queueing` by the requests that
wait, which `queues` fetches from the servers. The `scaler` picks one for a live workload, and
answers the HPA and KEDA. `replay` simulates the first over a trace.
"""
