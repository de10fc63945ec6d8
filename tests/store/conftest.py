import glob
import itertools
import os
import shutil
import subprocess
import tempfile
import time

import psycopg
import pytest

from tests.conftest import skip_unless_ci

PASSWORD = "ledger-9c1f7e3b5a"
NAMES = (f"fleet{number}" for number in itertools.count())


@pytest.fixture(scope="session")
def server():
    """The URL of a real PostgreSQL, on a socket in a scratch folder, for each database's name."""
    programs = max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="").removesuffix("initdb")
    if not programs:
        skip_unless_ci("PostgreSQL is not installed")
    folder = tempfile.mkdtemp(prefix="ledger-")
    how = {"cwd": folder, "env": {}, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with open(f"{folder}/password", "w") as file:
        file.write(PASSWORD)
    if os.getuid() == 0:
        for path in (folder, file.name):
            os.chown(path, 65534, 65534)
        how |= {"user": 65534, "group": 65534, "extra_groups": []}
    options = ["--no-sync", "-U", "runner", "-A", "scram-sha-256", "--pwfile", "password"]
    subprocess.run([f"{programs}initdb", *options, "data"], check=True, **how)
    process = subprocess.Popen([f"{programs}postgres", "-D", "data", "-F", "-h", "", "-k", folder], **how)
    try:
        while subprocess.call([f"{programs}pg_isready", "-h", folder, "-U", "runner"], **how):
            assert process.poll() is None
            time.sleep(0.05)
        yield lambda database: f"postgresql://runner:{PASSWORD}@/{database}?host={folder}"
    finally:
        process.send_signal(2)
        process.wait()
        shutil.rmtree(folder)


@pytest.fixture
def database(server):
    return next(NAMES)


@pytest.fixture
def sql(server, database):
    def execute(statement, on=database):
        with psycopg.connect(server(on), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    execute(f"CREATE DATABASE {database}", on="postgres")
    return execute


@pytest.fixture
def machines(make_box, server, database, sql):
    """Boxes with a state folder and a clone each, and one ledger."""

    def make(count):
        boxes = [make_box(name=f"m{number}") for number in range(count)]
        for box in boxes:
            box.env["SANDBOXRUN_LEDGER"] = server(database)
        for box in boxes[1:]:
            shutil.rmtree(box.repo)
            box.sh(f"git clone -q {boxes[0].repo} repo", cwd=box.root)
        return boxes

    return make
