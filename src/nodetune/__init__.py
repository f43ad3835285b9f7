"""Keep Kubernetes GPU nodes fed: plan CPUs, tune the node, and prove the effect."""
