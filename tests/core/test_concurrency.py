import subprocess
import sys


def test_workers_exit_when_their_parent_is_killed():
    script = (
        "import time\nfrom htrkit.core.concurrency import map_in_processes\n"
        "for _ in map_in_processes(time.sleep, [0, 600, 600], 2): print('running', flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"running\n"
        parent.kill()
        parent.communicate(timeout=60)  # the pipes close only when every worker has exited
