import pytest
import torch

from studies import ipdm_search, mplite_search
from tests.ehr_models.ipdm.miniature import SMALL, save_model
from tests.studies.serving.winners import SECRET_FOLDER, search, write_table, write_visits


@pytest.fixture(autouse=True)
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="session")
def visits(tmp_path_factory):
    return write_visits(tmp_path_factory.mktemp("data") / SECRET_FOLDER)


@pytest.fixture(scope="session")
def ipdm_flags(tmp_path_factory):
    space = tmp_path_factory.mktemp("space") / "space.toml"
    space.write_text('lr = [1e-3, 3e-3]\nwording = "embedded"')
    plm = save_model(tmp_path_factory.mktemp("plm"), embedding_size=16, initializer_range=0.1, **SMALL)
    return {"plm": plm, "space": space, "epochs": 1}


@pytest.fixture(scope="session")
def table_flags(tmp_path_factory, ipdm_flags):
    table = write_table(tmp_path_factory.mktemp("data") / SECRET_FOLDER / "cohort.csv")
    return ipdm_flags | {"data": table, "label": "outcome", "subject": "mrn"}


@pytest.fixture(scope="session")
def mplite(runs, visits):
    """Its backbone reads the visits' dates."""
    return search(
        mplite_search, runs, mlflow=True, name="mplite", data=visits, backbone=("hitanet",), trials=5, epochs=3
    )


@pytest.fixture(scope="session")
def ipdm(runs, table_flags):
    return search(ipdm_search, runs, mlflow=True, name="ipdm", **table_flags)
