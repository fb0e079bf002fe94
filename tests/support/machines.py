"""Several machines on this one, each with its own address, name, files and processes. It takes root.

Their network is a bridge in a namespace of its own, so nothing that runs on them can reach anything else.
"""

import hashlib
import itertools
import shlex
import shutil
import sys
from pathlib import Path

import psutil

from tests.support import wait_until
from tests.support.daemons import Daemons, run

REPOSITORY = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
PYTHON_FOLDERS = sorted({Path(sys.base_prefix), Path(sys.prefix), REPOSITORY})

_DIES_WITH_US = ("setpriv", "--pdeathsig", "KILL")
_IDLE = ("bash", "-c", "sleep infinity; exit")  # As the first process, bash also collects orphans.
_FILES = {
    "etc/passwd": "root:x:0:0::/tmp:/bin/sh\nuser:x:1000:1000::/tmp:/bin/sh\n",
    "etc/group": "root:x:0:\nuser:x:1000:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "etc/resolv.conf": "nameserver 127.0.0.1\n",
}


def succeed(*words):
    done = run(*words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Network(Daemons):
    def __init__(self, folder):
        super().__init__(folder)
        self.folder = folder
        self.hosts_file = folder / "hosts"
        self._numbers = itertools.count(2)
        self._machines = []
        self._records = {}
        self.publish("localhost", "127.0.0.1")

    def __enter__(self):
        self._switch = self.spawn(*_DIES_WITH_US, "unshare", "--net", "sh", "-c", "echo up; exec cat")
        self._switch.read_line()
        self._ip("link", "add", "switch", "up", "type", "bridge")
        return self

    def __exit__(self, *error):
        for machine in self._machines:
            machine.power_off()
        return super().__exit__(*error)

    def publish(self, name, ip):
        """Makes a name resolve, or move, on every machine."""
        self._records[name] = ip
        with self.hosts_file.open("a+") as file:  # In place, since the machines have this very file mounted.
            file.truncate(0)
            file.write("".join(f"{address} {host}\n" for host, address in self._records.items()))

    def machine(self, name, **options):
        """A running machine at a new address. Its name is not yet published."""
        number = next(self._numbers)
        machine = Machine(self, name, f"10.77.0.{number}", self.folder / f"{name}-{number}", **options)
        self._machines.append(machine)
        self._ip("link", "add", f"port{number}", "type", "veth", "peer", "name", "eth0", "netns", machine.pid)
        self._ip("link", "set", f"port{number}", "master", "switch", "up")
        setup = f"ip link set lo up && ip address add {machine.ip}/24 dev eth0 && ip link set eth0 up"
        succeed("nsenter", "--target", machine.pid, "--net", "sh", "-c", setup)
        return machine

    def _ip(self, *words):
        succeed("nsenter", "--target", self._switch.pid, "--net", "ip", *words)


class Machine:
    """It sees this system's programs and this Python, read-only. `volumes` and `read_only_volumes` map paths on it
    to ours. `wrapper` is a command that runs the rest, and `setup` is shell, run in its root before it starts."""

    def __init__(
        self,
        network,
        name,
        ip,
        root,
        *,
        volumes=None,
        read_only_volumes=None,
        read_only_root=False,
        files=None,
        wrapper=(),
        setup="",
        init=_IDLE,
    ):
        self._network, self.name, self.ip, self.root = network, name, ip, root
        for folder in ("etc", "proc", "sys", "dev", "run", "tmp", "var/tmp", "old-root"):
            (root / folder).mkdir(parents=True)
        for folder in ("tmp", "var/tmp"):
            (root / folder).chmod(0o1777)
        lend_compiled_kernels(root / "tmp/.cache/numba")
        for path, text in (_FILES | (files or {})).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
        system = [
            Path("/", each) for each in ("usr", "bin", "sbin", "lib", "lib64", "etc/alternatives", "etc/ld.so.cache")
        ]
        for link in filter(Path.is_symlink, system):
            (root / link.relative_to("/")).symlink_to(link.readlink())
        shared = [each for each in (*system, *PYTHON_FOLDERS) if each.exists() and not each.is_symlink()]
        devices = [f"/dev/{each}" for each in ("null", "zero", "full", "random", "urandom")]
        script = [
            f"set -e; mount --bind {_quoted(root)} {_quoted(root)}; cd {_quoted(root)}; hostname {name}",
            "mount -t proc proc proc; mount -o bind,ro proc/sys proc/sys; mount -t sysfs -o ro sysfs sys",
            "mount -t tmpfs -o mode=755 tmpfs dev; mkdir -m 1777 dev/shm; ln -s /proc/self/fd dev/fd",
            *(_bind(each, each, "rw") for each in devices),
            *(_bind(source, target, "rw") for target, source in (volumes or {}).items()),
            *(_bind(each, each, "ro") for each in shared),
            *(_bind(source, target, "ro") for target, source in (read_only_volumes or {}).items()),
            _bind(network.hosts_file, "/etc/hosts", "ro"),
            setup,
            "pivot_root . old-root; cd /; umount --lazy /old-root",
            "mount -o remount,bind,ro /" if read_only_root else "",
            f"echo up; exec {shlex.join(map(str, init))}",
        ]
        namespaces = ("--net", "--mount", "--uts", "--ipc", "--cgroup", "--pid", "--fork", "--kill-child")
        self.console = network.spawn(*_DIES_WITH_US, *wrapper, "unshare", *namespaces, "sh", "-c", "\n".join(script))
        assert self.console.read_line() == "up"
        (self._init,) = psutil.Process(self.console.pid).children()
        self.pid = self._init.pid

    def command(self, *words, env=None, user=0, cwd="/"):
        """What to run here so that `words` run there, with no variables but `env`."""
        variables = {"PATH": PATH, "HOME": "/tmp", "JAX_PLATFORMS": "cpu", "PYTHONDONTWRITEBYTECODE": "1"} | (env or {})
        enter = ("--net", "--mount", "--uts", "--ipc", "--cgroup", "--pid", f"--setuid={user}", f"--setgid={user}")
        settings = (f"{name}={value}" for name, value in variables.items())
        return ["nsenter", "--target", self.pid, *enter, "env", "-i", "-C", cwd, *settings, *words]

    def run(self, *words, **options):
        return run(*self.command(*words, **options))

    def succeed(self, *words, **options):
        return succeed(*self.command(*words, **options))

    def spawn(self, *words, **options):
        return self._network.spawn(*self.command(*words, **options))

    def http_status(self, host, port, path, timeout_s=20):
        """0 if nothing answers in time. A machine that is off does not even refuse."""
        request = 'exec 3<>"/dev/tcp/$0/$1" && printf "GET $2 HTTP/1.0\\r\\nHost: $0:$1\\r\\n\\r\\n" >&3 && cat <&3'
        answer = self.run("timeout", timeout_s, "bash", "-c", request, host, port, path).stdout
        return int(answer.split()[1]) if answer else 0

    def power_off(self):
        """The kernel kills everything on it."""
        if self.console.popen.poll() is None:
            self._init.kill()
            self.console.exit_code()


def lend_compiled_kernels(folder):
    """Fills a Numba cache with what this checkout has compiled, which spares a new machine seconds of compiling."""
    source = REPOSITORY / "server/momentumd_server/devices"
    (cache := folder / f"devices_{hashlib.sha1(bytes(source)).hexdigest()}").mkdir(parents=True, exist_ok=True)
    cache.chmod(0o777)
    for file in source.glob("__pycache__/*.nb[ic]"):
        shutil.copyfile(file, cache / file.name)


def program_of(process):
    """The program that `Machine.spawn` started. Its handle is for nsenter, which passes no signal on."""
    (program,) = wait_until(psutil.Process(process.pid).children)
    return program


def _quoted(path):
    return shlex.quote(str(path))


def _bind(source, target, mode):
    inside = _quoted(f".{target}")
    make = f"mkdir -p {inside}" if Path(source).is_dir() else f'mkdir -p "$(dirname {inside})"; touch {inside}'
    return f"[ -e {inside} ] || {{ {make}; }}; mount -o bind,{mode} {_quoted(source)} {inside}"
