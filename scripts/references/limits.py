"""The bounds that no flag changes."""

from momentumd_common import cluster, frames, keys, layout, rounds, rule_definitions, wire
from momentumd_common.sizes import format_size
from momentumd_server.config import files
from momentumd_server.status import http_server
from momentumd_server.tensorflow import gateway, host, rendezvous
from momentumd_server.tensorflow.graphs import expansion
from momentumd_server.tensorflow.services import eager_context, master, worker
from momentumd_server.tracing import symbols

from .markdown import table


def fixed() -> str:
    rows = {
        "a name": f"{layout.NAME_CHARS_MAX:,} characters",
        "a tensor's rank": f"{layout.RANK_MAX}",
        "tensors in a group": f"{layout.TENSORS_MAX:,}",
        "the dim of a table with keys": f"{keys.DIM_MAX:,}",
        "keys in one of its shards": f"{keys.SHARD_ROWS_MAX:,}",
        "a rule of your own": f"{rule_definitions.SLOTS_MAX} slots, {rule_definitions.ARGUMENTS_MAX} arguments and "
        f"{symbols.OPERATIONS_MAX:,} operations",
        "trainers in a round": f"{rounds.TRAINERS_MAX:,}",
        "`max_lateness`": f"{rounds.LATENESS_MAX:,}",
        "`fragments`": f"{rounds.FRAGMENTS_MAX:,}",
        "tasks in a cluster": f"{cluster.TASKS_MAX:,}",
        "a gRPC message, or a request without its payload": format_size(wire.MESSAGE_BYTES_MAX),
        "tensors in one of the Master's own calls": format_size(frames.UNARY_BYTES_MAX),
        "a resent call's time on the way to the Master": f"{wire.TRANSIT_S_MAX} s; a slower one is recognised only "
        "while `--max-clients` keeps its client",
        "a configuration file": format_size(files.FILE_BYTES_MAX),
        "connections to `--metrics-port`": f"{http_server._CONNECTIONS_MAX} at once, each dropped after "
        f"{http_server._Handler.timeout} s of silence",
    }
    return table(["what", "limit"], rows.items())


def for_tensorflow() -> str:
    rows = {
        "a tensor": "`--max-request`. An empty one is measured by its lengths that are not zero.",
        "a message": "`--max-request`, or 2 GiB if that is less. gRPC buffers this much of any call to such a daemon; "
        f"`--no-tensorflow` makes it {format_size(wire.MESSAGE_BYTES_MAX)}.",
        "calls at once": f"{gateway._CALLS_FOR_A_NATIVE_ONE} times `--max-calls`",
        "variables, queues and tables": "`--max-names` and `--memory-limit`",
        "the tensors that one eager client keeps on a task": f"{eager_context._TENSORS_MAX:,}, and as many bytes "
        "again as `--memory-limit`",
        "sessions and eager contexts": f"{host.SESSIONS_MAX:,}; then one that has been silent for "
        f"{host.SILENCE_S:g} s makes way",
        "graphs or callables in a session": f"{worker.PROGRAMS_MAX:,}",
        "functions in a context": f"{eager_context._FUNCTIONS_MAX:,}",
        "a graph, with its calls expanded": f"{expansion._NODES_MAX:,} nodes, and calls {expansion._DEPTH_MAX} deep",
        "steps that have not been cleaned up": f"{rendezvous._STEPS_MAX:,}, each for {rendezvous._ABANDONED_S:,g} s",
        "a new session's wait for other tasks": f"its `operation_timeout_in_ms`, or {master._START_WAIT_S:g} s",
    }
    return table(["what", "limit"], rows.items())
