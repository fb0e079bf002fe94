"""Runs a rendered pod on a machine of the tests, as a kubelet would: its command, variables, volumes, user and probes.

The image's part comes from the Dockerfile, with this Python in place of the one that it installs.
"""

import base64
import json
import os
import re
from pathlib import Path

from tests.support import wait_until
from tests.support.machines import REPOSITORY, lend_compiled_kernels, program_of

DOCKERFILE = REPOSITORY / "deploy/Dockerfile"


def image_instructions(name):
    last_stage = DOCKERFILE.read_text().rpartition("\nFROM ")[2]
    return re.findall(rf"^{name} (.*)", last_stage, re.MULTILINE)


def only(objects, kind, name=None):
    (found,) = [each for each in objects if each["kind"] == kind and name in (None, each["metadata"]["name"])]
    return found


class Pod:
    def __init__(self, network, objects, template, name, labels=None, env=None, claims=()):
        self._network, self._objects, self.name = network, objects, name
        self._spec = spec = template["spec"]
        (self._container,) = spec["containers"]
        self._labels = template.get("metadata", {}).get("labels", {}) | (labels or {})
        self.user = spec.get("securityContext", {}).get("runAsUser", 1000)
        sources = {each["name"]: self._volume(each) for each in spec["volumes"]}
        sources |= {each: self._folder(f"{each}-{name}") for each in claims}
        mounts = self._container["volumeMounts"]
        self._sources = {each["mountPath"]: sources[each["name"]] for each in mounts}
        self.machine = network.machine(
            name,
            volumes={each["mountPath"]: sources[each["name"]] for each in mounts if not each.get("readOnly")},
            read_only_volumes={each["mountPath"]: sources[each["name"]] for each in mounts if each.get("readOnly")},
            read_only_root=self._container.get("securityContext", {}).get("readOnlyRootFilesystem", False),
        )
        self.env = {each["name"]: self._value(each) for each in self._container.get("env", ())} | (env or {})

    def start(self):
        """For a container of momentumd's image."""
        entrypoint = self._container.get("command") or json.loads(*image_instructions("ENTRYPOINT"))
        image_env = dict(each.split("=", 1) for each in image_instructions("ENV") if not each.startswith("PATH="))
        words = [*entrypoint, *self._container["args"]]
        env = image_env | self.env
        cache = Path(env["NUMBA_CACHE_DIR"])
        lend_compiled_kernels(self._sources[str(cache.parent)] / cache.name)
        self.process = self.machine.spawn(*words, env=env, user=self.user)
        return self

    def port(self, name):
        return {each["name"]: each["containerPort"] for each in self._container["ports"]}[name]

    def passes(self, probe, prober):
        request, timeout_s = self._container[probe]["httpGet"], self._container[probe].get("timeoutSeconds", 1)
        return 200 <= prober.http_status(self.machine.ip, self.port(request["port"]), request["path"], timeout_s) < 400

    def wait_until_ready(self, prober):
        self.process.ready()
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            wait_until(lambda probe=probe: self.passes(probe, prober))

    def delete(self):
        program_of(self.process).terminate()
        status = self.process.exit_code()
        self.machine.power_off()
        return status

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        label = re.fullmatch(r"metadata\.labels\['(.*)'\]", variable["valueFrom"]["fieldRef"]["fieldPath"])[1]
        return self._labels[label]

    def _volume(self, volume):
        if "persistentVolumeClaim" in volume:
            claim = only(self._objects, "PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"])
            return self._folder(claim["metadata"]["name"])
        folder = self._folder(f"{volume['name']}-{os.urandom(4).hex()}")
        files, mode = {}, 0o644
        if "configMap" in volume:
            data = only(self._objects, "ConfigMap", volume["configMap"]["name"])["data"]
            files = {name: text.encode() for name, text in data.items()}
        elif "secret" in volume:
            data = only(self._objects, "Secret", volume["secret"]["secretName"])["data"]
            files = {name: base64.b64decode(text) for name, text in data.items()}
            mode = volume["secret"].get("defaultMode", mode)
        else:
            assert "emptyDir" in volume
            folder.chmod(0o777)
        for name, contents in files.items():
            (folder / name).write_bytes(contents)
            (folder / name).chmod(mode)
        return folder

    def _folder(self, name):
        """Owned by root, so that a pod reaches it only through fsGroup."""
        folder = self._network.folder / "volumes" / name
        folder.mkdir(parents=True, exist_ok=True)
        os.chown(folder, 0, self._spec.get("securityContext", {}).get("fsGroup", 0))
        folder.chmod(0o2775)
        return folder
