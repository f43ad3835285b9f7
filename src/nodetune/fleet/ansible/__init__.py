"""Turns an Ansible inventory into a pyinfra one.

Ansible's own programs read the inventory and ansible.cfg, and expand the templates (`programs`).
`variables` keeps secrets out of that, `conversion` gives each variable pyinfra's name, `ssh`
turns SSH arguments into a configuration, and `output` writes the file.
"""
