"""The one Kubernetes client. Nothing outside this package imports lightkube.

`client` has the calls, on the kinds in `resources`, and each failure is one of `errors`. Below it,
`transport` signs and repeats requests, as the kubeconfig (`config`, `credentials`) and `retry` say.
"""
