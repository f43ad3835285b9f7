"""The tier agent: an NRI plugin that sets each pod's tier before its first instruction."""
