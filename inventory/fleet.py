"""A mixed fleet. Each group takes its profile from group_data/; put your own hosts here."""

training = ["train-1.example.com", "train-2.example.com"]
inference = [
    "serve-1.example.com",
    # Host data overrides the group's profile key by key.
    ("serve-2.example.com", {"nodetune": {"cpus": {"housekeeping_cores": 4}}}),
]
shared = ["dev-1.example.com"]
