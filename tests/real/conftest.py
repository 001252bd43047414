import itertools
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("support", "servers", "interception")

import interception  # noqa: E402
import servers  # noqa: E402
from certificates import Authority  # noqa: E402
from grpc_service import Service  # noqa: E402
from support import Process, Proxy  # noqa: E402


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def proxy(tmp_path, cleanup):
    """`proxy(upstream, *rules, **keys)` starts a tarpit, which must exit 0 when the test ends."""
    numbers = itertools.count()
    return lambda *args, **keys: cleanup.enter_context(Proxy(tmp_path / f"tarpit-{next(numbers)}", *args, **keys))


@pytest.fixture
def spawn(tmp_path, cleanup):
    """`spawn(program, *args)` starts a program, which is stopped when the test ends."""
    numbers = itertools.count()
    return lambda *args, **keys: cleanup.enter_context(Process(tmp_path / f"{next(numbers)}.log", *args, **keys))


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"), "test-ca")


@pytest.fixture(scope="session")
def identity(ca):
    """A certificate from `ca` for localhost and 127.0.0.1."""
    return ca.issue("server")


@pytest.fixture(scope="session")
def nginx(tmp_path_factory, ca, identity):
    with servers.nginx(tmp_path_factory.mktemp("nginx"), ca.cert, identity) as server:
        yield server


@pytest.fixture(scope="session")
def redis_port(tmp_path_factory):
    with servers.redis(tmp_path_factory.mktemp("redis")) as port:
        yield port


@pytest.fixture(scope="session")
def postgres_port(identity):
    with servers.postgres(identity) as port:
        yield port


@pytest.fixture(scope="session")
def mariadb_port(tmp_path_factory, identity):
    with servers.mariadb(tmp_path_factory.mktemp("mariadb"), identity) as port:
        yield port


@pytest.fixture
def grpc_service():
    with Service() as service:
        yield service


@pytest.fixture(scope="session")
def tools():
    with interception.open_folder() as folder:
        yield interception.Tools(folder)


@pytest.fixture
def open_folder():
    with interception.open_folder() as folder:
        yield folder


@pytest.fixture(params=["plain", "docker"])
def profile(request, tools):
    """What stands before tarpit: nothing, or a filter that denies `pidfd_getfd` as Docker's default profile does."""
    return tools.denying("pidfd_getfd") if request.param == "docker" else []


@pytest.fixture
def user(tools, open_folder, cleanup, profile):
    """Starts tarpit as an ordinary user, under each profile."""
    return interception.Launcher(tools, open_folder, cleanup, [*interception.AS_USER, *profile])
