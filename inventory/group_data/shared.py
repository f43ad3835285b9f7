nodetune_profile = "tiers-only"
