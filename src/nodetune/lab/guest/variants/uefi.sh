# The default node under Secure Boot, with shim and Debian's signed GRUB; containerd 2.x; Slurm.
. /lab-setup/common.sh

install_packages debs/*.deb sid/*.deb
configure_slurm 2

cat > /etc/containerd/config.toml <<'TOML'
version = 3

[plugins.'io.containerd.cri.v1.images'.pinned_images]
  sandbox = 'localhost/busybox:lab'

[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc]
  runtime_type = 'io.containerd.runc.v2'

[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]
  SystemdCgroup = true
TOML

mount_esp /dev/vda2
rm -r /boot/grub/i386-pc
# No firmware runs now. At the first boot, shim's fallback makes the firmware's entry for Debian.
grub-install --target=x86_64-efi --uefi-secure-boot --no-nvram --force-extra-removable \
    --bootloader-id=debian
cp /boot/efi/EFI/debian/fbx64.efi /boot/efi/EFI/BOOT
update-grub
finish /boot/efi
