nodetune_profile = "inference"
