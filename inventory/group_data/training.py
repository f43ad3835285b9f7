nodetune_profile = "training"
