"""The process that copies are forked from."""

import gc
import os
import tempfile
import time

import psutil

from mqrl.envs.template import Template
from tests.support.servers import wait_until


def test_no_forked_process_finalises_the_garbage_of_its_parent(tmp_path):
    def serve(_copy, link):
        gc.collect()
        link.sendall(b"%d" % gc.isenabled())

    gc.collect()
    garbage = [tempfile.TemporaryDirectory(dir=tmp_path)]
    garbage.append(garbage)
    gc.collect()  # into the oldest generation, where it outlasts the fork
    del garbage
    template = Template(serve, gc.collect, "")
    with template.start(0)[1] as link:
        assert link.recv(1) == b"1"
    template.close()
    assert len(list(tmp_path.iterdir())) == 1
    assert gc.isenabled()


def test_an_import_that_never_ends_keeps_no_process_alive_after_the_close(tmp_path):
    def import_target():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    template = Template(print, import_target, "")
    (importing,) = wait_until(lambda: list(tmp_path.iterdir()))
    template.close()
    assert not psutil.pid_exists(int(importing.name))
