"""All that the product takes from Ray beyond its public interface. Ray's minor version is pinned for this file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


def container_limits() -> tuple[int, int]:
    """The cores and bytes of memory that Ray would find. It says so publicly only once it has started."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_num_cpus

    return get_num_cpus(override_docker_cpu_warning=True), get_system_memory()


@contextmanager
def quiet_start() -> Iterator[None]:
    """Surround `ray.init`, which has no setting for either of these.

    It would take over SIGTERM, and exit without closing the study. And it would start three processes that a study has
    no use for, and waits for: the autoscaler's monitor, the log forwarder and the usage reporter.
    """
    unused = dict.fromkeys(("start_monitor", "start_log_monitor", "start_api_server"), mock.DEFAULT)
    with mock.patch("ray._private.utils.set_sigterm_handler"), mock.patch.multiple("ray._private.node.Node", **unused):
        yield


def cancel_pending(controller: Any, trial: Any) -> None:
    """Tune's `stop_trial` goes on counting a pending trial, and then reuses no actor with other resources."""
    whole = controller.stop_trial.__self__  # a scheduler is given only a part of it
    whole.stop_trial(trial)
    if trial in whole._staged_trials:
        whole._unstage_trial_with_resources(trial)
