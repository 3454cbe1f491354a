"""A stateless group whose members are threads of the test."""

from concurrent.futures import ThreadPoolExecutor

from support.ranks import free_port

from lockstep.distributed import stateless_init_process_group


def on_two_threads(body, **options):
    """They would never meet if a wait held the GIL."""
    port = free_port()

    def member(rank):
        with stateless_init_process_group("127.0.0.1", port, rank, 2, **options) as group:
            return body(group)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(member, range(2)))
