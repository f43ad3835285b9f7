_sudo = True
# Plain pyinfra would accept an unknown host key.
ssh_strict_host_key_checking = "yes"
nodetune = {"tiers": {"batch_namespaces": ["jobs"]}}
