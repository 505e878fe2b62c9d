"""Runs studies in the test's own process: the real dispatcher, loop and record, without Ray's seconds of start-up.

It serves tests of what a study finds and writes. Tests of how it is run start real Ray.
"""

import threading
from contextlib import contextmanager
from unittest import mock

from studies.engine.execution.loop import TrainerGroup
from studies.engine.session.session import Session
from studies.engine.tracking.mirror import Mirror


class InlineWorkers:
    def __init__(self, session, packed):
        self.session, self.packed, self.error, self.closing = session, packed, None, False
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.thread.start()

    def serve(self):
        trainers, reports, lock, dispatcher = TrainerGroup("cpu"), [], self.session.lock, self.session.dispatcher
        try:
            dispatcher.packing.open("inline", on_gpu=self.packed)
            while not self.closing:
                with lock:
                    orders = dispatcher.receive("inline", reports)
                    dispatcher.assign("inline", orders, gpus=int(self.packed))
                    trainers.remove(orders.stop)
                    for assignment in orders.start:
                        trainers.add(assignment)
                    if not trainers.by_key:
                        lock.notify_all()
                        lock.wait(0.005)
                reports = trainers.advance()
        except Exception as error:
            with lock:
                self.error = error
                lock.notify_all()

    def close(self):
        self.closing = True
        self.thread.join()


@contextmanager
def inline(*, mlflow=False, packed=False):
    """With `packed`, jobs are grouped as on a GPU."""

    def start(session):
        workers = InlineWorkers(session, packed)
        session.running_ray.callback(workers.close)
        return workers

    follow = Mirror._follow if mlflow else lambda mirror: None
    with mock.patch.object(Session, "_start_tuner", start), mock.patch.object(Mirror, "_follow", follow):
        yield
