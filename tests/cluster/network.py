"""Hosts on one switch. Each is a set of namespaces that lives as long as its processes, and has no way out."""

import functools
import shutil
import subprocess
import sys

from .processes import run


@functools.cache
def obstacle():
    """Why this user cannot make hosts, or None."""
    if sys.platform != "linux":
        return "network namespaces need Linux"
    if missing := [tool for tool in ("ip", "unshare", "nsenter", "mount") if not shutil.which(tool)]:
        return f"network namespaces need {', '.join(missing)} (from iproute2 and util-linux)"
    probe = ["unshare", "--net", "--mount", "--uts", "ip", "link", "add", "probe", "type", "veth"]
    if refusal := subprocess.run(probe, capture_output=True, text=True).stderr.strip():
        return f"network namespaces need root's rights: {refusal}"
    return None


class Namespaces:
    def __init__(self, start):
        self._start = start
        holder = start("unshare", "--net", "--mount", "--uts", "sh", "-c", "echo ready; read _")
        holder.expect("ready")
        self.pid = holder.pid
        self._enter = ["nsenter", "--target", str(holder.pid), "--net", "--mount", "--uts"]

    def shell(self, script, *arguments):
        return run(*self._enter, "sh", "-ec", script, "sh", *map(str, arguments))

    def start(self, *command, cwd="/", **options):
        return self._start(*self._enter, "env", f"--chdir={cwd}", *command, **options)


class Host(Namespaces):
    def __init__(self, start, switch, number, hostname, hosts_file):
        super().__init__(start)
        self.ip = f"10.77.0.{number}"
        self._switch, self._port, self._hosts_file = switch, f"port{number}", hosts_file
        self.learn("127.0.0.1", "localhost")
        switch.shell("ip link add $1 type veth peer name eth0 netns $2; ip link set $1 up", self._port, self.pid)
        self.plug_in()
        self.shell(
            """
            echo $1 > /proc/sys/kernel/hostname
            ip link set lo up; ip address add $2/24 dev eth0; ip link set eth0 up
            mount --bind "$3" /etc/hosts; mount --bind /dev/null /etc/resolv.conf
            mount -t tmpfs -o size=64m tmpfs /dev/shm
            """,
            hostname,
            self.ip,
            hosts_file,
        )

    def learn(self, ip, name):
        with self._hosts_file.open("a") as hosts:
            print(ip, name, file=hosts)

    def plug_in(self):
        self._switch.shell("ip link set $1 master switch", self._port)

    def unplug(self):
        """Packets vanish, and neither end is told."""
        self._switch.shell("ip link set $1 nomaster", self._port)


class Network:
    def __init__(self, start, folder):
        self._start, self._folder, self._count = start, folder, 0
        self._switch = Namespaces(start)
        self._switch.shell("ip link add switch type bridge; ip link set switch up")

    def host(self, hostname):
        """A host that nobody knows by name yet."""
        self._count += 1
        return Host(self._start, self._switch, self._count, hostname, self._folder / f"hosts{self._count}")

    def hosts(self, *names, own_ip=None):
        """Hosts that know each other by name. Each knows itself as `own_ip`, if that is given."""
        hosts = {name: self.host(name) for name in names}
        for host in hosts.values():
            for name, other in hosts.items():
                host.learn(own_ip if own_ip and other is host else other.ip, name)
        return list(hosts.values())
