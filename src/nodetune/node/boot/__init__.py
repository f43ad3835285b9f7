"""Finds which kernel and arguments a node will boot with.

`firmware` follows the firmware to a boot loader. For GRUB, `grub_script` parses the configuration,
`grub_menu` runs it, and `grub_config` regenerates it. `bls` reads the entries of either loader.
"""
