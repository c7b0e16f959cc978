"""The models and servers that the jobs of all tests share. Each is made when it is first used."""

from functools import cached_property

import families
import pytest
import servers
from engine import BUILD


class Stock:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self._made = {}

    def once(self, make, *arguments):
        """What `make(*arguments, folder)` gives, for a new folder."""
        key = make, *arguments
        if key not in self._made:
            self._made[key] = make(*arguments, self._new_folder())
        return self._made[key]

    def _new_folder(self):
        folder = self.folder / str(len(list(self.folder.iterdir())))
        folder.mkdir()
        return folder

    def model(self, family):
        return self.once(families.write, family)

    def job(self, family, tp=1, ep=False):
        """For vLLM's default loader. At tp 2, the test of the layout needs the values too."""
        model = self.model(family)
        dump = {"dump": f"{model}-{ep}-{{rank}}.safetensors"} if tp == 2 else {}
        arguments = {"args": {"enable_expert_parallel": True}} if ep else {}
        return {"model": model, "tp": tp} | dump | arguments

    @cached_property
    def server(self):
        """The socket of a `loader serve`."""
        socket = self._new_folder() / "socket"
        command = [BUILD / "bin/loader", "serve", "--socket", socket, "--root", self.folder]
        self._stack.enter_context(servers.running(command, socket.with_name("log"), socket.exists))
        return socket

    @cached_property
    def _nginx(self):
        if not servers.NGINX:
            pytest.skip("nginx is not installed")
        return self._stack.enter_context(servers.nginx(self.folder, self._new_folder()))

    def http_url(self, model):
        return f"{self._nginx.url}/{model.relative_to(self.folder)}"

    @cached_property
    def s3(self):
        if not servers.WEED.exists():
            pytest.skip("SeaweedFS is not installed: `make peers-environment` does it")
        return self._stack.enter_context(servers.seaweedfs(self._new_folder()))
