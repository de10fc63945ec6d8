"""Emptying an outbox into its sink. As a program, this is the short-lived process that a run leaves behind."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress

from sandboxrun.pipeline.auditing.sink_command import run_command
from sandboxrun.pipeline.auditing.sink_http import post_to_matrix, post_to_webhook
from sandboxrun.policy.sinks import as_webhook
from sandboxrun.store import outbox
from sandboxrun.store.audit_reader import Record


def deliver(state: str, folder: str, environ: Mapping[str, str], *, wait: bool = True) -> outbox.Delivery:
    address = outbox.address_of(folder)
    sink = address.sink

    def send(line: bytes, record: Record) -> None:
        if sink.command:
            run_command(sink.command, environ, address.repo, line)
        elif sink.matrix:
            post_to_matrix(sink.matrix, environ, record)
        else:
            post_to_webhook(as_webhook(sink.webhook), environ, line, record)

    return outbox.drain(state, folder, send, wait=wait)


if __name__ == "__main__":
    with suppress(BlockingIOError):
        deliver(sys.argv[1], sys.argv[2], os.environ, wait=False)
