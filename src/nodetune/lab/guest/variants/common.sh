# Shared by the variants' scripts, each of which runs once as PID 1 of its guest.
set -eux
export PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive
cd /lab-setup
# The reasons for these are in the default node's setup.sh.
ARGUMENTS='init_on_alloc=0 norandmaps cryptomgr.notests lsm=lockdown mitigations=off oops=panic panic=1 quiet'

install_packages() {
    sed -i s/^update_initramfs=yes/update_initramfs=no/ /etc/initramfs-tools/update-initramfs.conf
    dpkg --install --skip-same-version --force-depends,overwrite,confold,conflicts "$@"
    sed -i s/^update_initramfs=no/update_initramfs=yes/ /etc/initramfs-tools/update-initramfs.conf
}

mount_esp() {
    mkfs.vfat -F 32 -n LABESP "$1"
    mkdir -p /boot/efi
    mount "$1" /boot/efi
    echo 'LABEL=LABESP /boot/efi vfat umask=0077 0 0' >> /etc/fstab
}

# A cluster of this one node. The argument is its threads per core.
configure_slurm() {
    cat > /etc/slurm/slurm.conf <<SLURM
ClusterName=lab
SlurmctldHost=lab-node
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup,task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
ReturnToService=2
MessageTimeout=60
NodeName=lab-node Sockets=1 CoresPerSocket=$((4 / $1)) ThreadsPerCore=$1 RealMemory=1024
PartitionName=all Nodes=ALL Default=YES
SLURM
    echo ConstrainCores=yes > /etc/slurm/cgroup.conf
    systemctl enable munge slurmctld slurmd
}

finish() {
    cd /
    rm -r /lab-setup
    umount "$1"
    sync
    mount -o remount,ro / || true
    echo LAB-SETUP-DONE
    sleep 1
    busybox poweroff -f
}
