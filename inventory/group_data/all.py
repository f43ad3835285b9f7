_sudo = True
nodetune = {"tiers": {"batch_namespaces": ["jobs"]}}
