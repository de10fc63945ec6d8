"""A real terminal, by tmux, with a server of its own."""

import shlex
import subprocess
import time


class Terminal:
    def __init__(self, box, env=None):
        self._tmux = ["tmux", "-S", str(box.root / "tmux"), "-f", "/dev/null"]
        self._env = box.env | {"PS1": "$ ", "PAGER": "cat", "SHELL": "/bin/sh"} | (env or {})
        self._launcher = box.launcher
        self.tmux("new-session", "-d", "-x", "120", "-y", "50", "-c", str(box.repo), "bash --norc --noprofile")

    def tmux(self, *arguments):
        return subprocess.check_output([*self._tmux, *arguments], env=self._env, text=True)

    def type(self, line):
        self.tmux("send-keys", "-l", line)
        self.press("Enter")

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def sandboxrun(self, arguments):
        self.type(shlex.join([*self._launcher, *arguments]) + '; echo "exit=$?"')

    def screen(self, *flags):
        return self.tmux("capture-pane", "-p", "-J", *flags)

    def wait_for(self, text, seconds=30):
        deadline = time.monotonic() + seconds
        while text not in (screen := self.screen()):
            assert time.monotonic() < deadline, f"no {text!r} in:\n{screen}"
            time.sleep(0.03)
        return screen

    def close(self):
        self.tmux("kill-server")
