# Runs once as PID 1 of the guest, and turns a bare Debian into a node laid out as kubeadm does it.
set -eux
export PATH=/usr/sbin:/usr/bin
cd /lab-setup

echo lab-node > /etc/hostname
echo '127.0.0.1 localhost lab-node' > /etc/hosts
echo 'LABEL=labroot / ext4 defaults 0 0' > /etc/fstab
: > /etc/resolv.conf
rm -f /etc/machine-id
systemd-machine-id-setup

useradd --create-home --password '*' lab
echo 'lab ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/lab
install -D -m 644 user_key.pub /root/.ssh/authorized_keys
install -D -m 644 user_key.pub /home/lab/.ssh/authorized_keys
rm /etc/ssh/ssh_host_*
install -m 600 host_key /etc/ssh/ssh_host_ed25519_key
install -m 644 host_key.pub /etc/ssh/ssh_host_ed25519_key.pub
printf '[Match]\nType=ether\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n' \
    > /etc/systemd/network/lab.network
mkdir -p /etc/systemd/system.conf.d
printf '[Manager]\nDefaultTimeoutStopSec=10s\n' > /etc/systemd/system.conf.d/lab.conf

install -m 755 kubelet /usr/bin/kubelet
install -m 644 kubelet.service /usr/lib/systemd/system/
install -D -m 644 10-kubeadm.conf /usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf
install -D -m 644 kubelet-config.yaml /var/lib/kubelet/config.yaml
install -m 644 containerd.toml /etc/containerd/config.toml
echo 'KUBELET_EXTRA_ARGS=' > /etc/default/kubelet
mkdir -p /etc/kubernetes/manifests
systemctl enable kubelet systemd-networkd
# Periodic jobs would spend the emulator's time in the middle of a measurement.
systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer fstrim.timer \
    systemd-networkd-wait-online.service getty.target ldconfig.service
sh lighten.sh

python3 pod-image.py > /tmp/busybox.tar
containerd > /dev/null 2>&1 &
containerd_pid=$!
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
ctr -n k8s.io images import /tmp/busybox.tar
kill "$containerd_pid"
wait "$containerd_pid" || true

# Emulating several CPUs, QEMU 7.2 now and then runs stale code while the kernel patches itself.
# So a panic reboots, and a trial boot gets more tries. One standing quota keeps pods' quotas from
# patching the scheduler, and one standing perf event does that for the recorder's.
install -m 755 perf-event.py /usr/sbin/lab-perf-event
printf '[Unit]\nBefore=ssh.service\n[Service]\nType=forking\nExecStart=/usr/sbin/lab-perf-event\n' \
    > /usr/lib/systemd/system/lab-perf-event.service
systemctl add-wants multi-user.target lab-perf-event.service
mkdir /etc/systemd/system/dbus.service.d
printf '[Service]\nCPUQuota=800%%\n' > /etc/systemd/system/dbus.service.d/lab.conf
# A starved emulator must not make the kernel distrust the TSC, after which no tick ever stops.
# The emulator is slow to clear pages, and finds its translations again only at the same addresses.
cat > /etc/default/grub <<'GRUB'
NODETUNE_TRIAL_BOOTS=4
GRUB_DEFAULT=0
GRUB_TIMEOUT=0
GRUB_TERMINAL=serial
GRUB_DISABLE_RECOVERY=true
GRUB_CMDLINE_LINUX="console=tty0 console=ttyS0 init_on_alloc=0 norandmaps cryptomgr.notests lsm=lockdown"
GRUB_CMDLINE_LINUX_DEFAULT="mitigations=off tsc=reliable oops=panic panic=1 quiet"
GRUB
rm -f /etc/grub.d/05_debian_theme /etc/grub.d/20_linux_xen /etc/grub.d/30_*
grub-install /dev/vda
update-grub

cd /
rm -r /lab-setup /tmp/busybox.tar
sync
mount -o remount,ro / || true
echo LAB-SETUP-DONE
sleep 1
busybox poweroff -f
