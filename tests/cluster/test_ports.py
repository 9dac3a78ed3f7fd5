import socket

from support.servers import free_port as port_for_a_test

from anyjev_cluster.launch.ports import free_port


def test_the_system_never_chooses_a_port_that_we_chose():
    theirs = []
    for _ in range(500):
        with socket.create_server(("127.0.0.1", 0)) as server:
            theirs.append(server.getsockname()[1])
    assert max(choose() for choose in (free_port, port_for_a_test) for _ in range(100)) < min(theirs)


def test_a_preferred_port_is_taken_only_if_it_is_free():
    first, second = port_for_a_test(), port_for_a_test()
    assert free_port([first, second]) == first
    with socket.create_server(("127.0.0.1", first)):
        assert free_port([first, 70_000, second]) == second
        assert free_port([first]) not in (first, second)
