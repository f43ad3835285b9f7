# The default node with /boot laid out as on RHEL: on XFS, with GRUB reading BLS entries; and an
# older kubelet.
. /lab-setup/common.sh

install -m 755 kubelet /usr/bin/kubelet
install_packages debs/*.deb
dpkg --purge --force-depends grub-pc-bin grub2-common grub-common
install_packages sid/*.deb

rm -rf /boot/grub
mv /boot /lab-setup/boot
mkdir /boot
mkfs.xfs -L labboot /dev/vda2
mount /dev/vda2 /boot
echo 'LABEL=labboot /boot xfs defaults 0 0' >> /etc/fstab
cp -a boot/* /boot

mkdir -p /boot/grub2/i386-pc /boot/loader/entries
cp /usr/lib/grub/i386-pc/*.mod /usr/lib/grub/i386-pc/*.lst /usr/lib/grub/i386-pc/boot.img \
    /boot/grub2/i386-pc
grub-mkimage -O i386-pc -p '(,msdos2)/grub2' -o /boot/grub2/i386-pc/core.img biosdisk part_msdos xfs
/usr/lib/grub/i386-pc/grub-bios-setup -d /boot/grub2/i386-pc /dev/vda

release=$(ls /usr/lib/modules)
machine=$(cat /etc/machine-id)
ARGUMENTS="console=tty0 console=ttyS0 tsc=reliable $ARGUMENTS"
echo "root=LABEL=labroot ro $ARGUMENTS" > /etc/kernel/cmdline
cat > /etc/default/grub <<DEFAULTS
NODETUNE_TRIAL_BOOTS=4
GRUB_DEFAULT=saved
GRUB_CMDLINE_LINUX="$ARGUMENTS"
GRUB_ENABLE_BLSCFG=true
DEFAULTS
for version in "$release" 0-rescue; do
    cat > "/boot/loader/entries/$machine-$version.conf" <<ENTRY
title Linux ($version)
version $version
linux /vmlinuz-$release
initrd /initrd.img-$release
options $(cat /etc/kernel/cmdline)
ENTRY
done
grub-editenv /boot/grub2/grubenv set "saved_entry=$machine-$release"
# Debian's generator writes no `blscfg`, so this stands in for what RHEL's does.
cat > /boot/grub2/grub.cfg <<'GRUB'
load_env
if [ "${next_entry}" ]; then
    set default="${next_entry}"
    set next_entry=
    save_env next_entry
else
    set default="${saved_entry}"
fi
serial
terminal_input serial
terminal_output serial
set timeout=0
search --no-floppy --label --set=root labboot
blscfg
if [ -f ${config_directory}/custom.cfg ]; then
    source ${config_directory}/custom.cfg
fi
GRUB
finish /boot
