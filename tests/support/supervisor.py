"""Does what systemd and a machine's firmware would: starts agents again, and reboots."""

import contextlib
import threading
import uuid

from cluster import power_off


@contextlib.contextmanager
def supervised(cluster, names, sockets, *flags):
    """Starts the nodes, each with a separate agent. Gives the present agents by name."""
    agents, done = {}, threading.Event()

    def boot(name):
        (boot_id := cluster.folder / f"boot-{name}").touch()
        reboot = ["--boot-id-file", boot_id, "--reboot-command", f"touch reboot-{name}"]
        agents[name] = cluster.start_apart(name, sockets / name, "--http", "off", *reboot, *flags)

    def supervise():
        while not done.wait(0.05):
            for name in names:
                if (asked := cluster.folder / f"reboot-{name}").exists():
                    power_off(agents[name])
                    power_off(cluster.nodes.pop(name))
                    asked.unlink()
                    (cluster.folder / f"boot-{name}").write_text(uuid.uuid4().hex)
                if agents[name].process.poll() is not None:
                    boot(name)

    for name in names:
        boot(name)
    (thread := threading.Thread(target=supervise)).start()
    try:
        yield agents
    finally:
        done.set()
        thread.join()
