"""The API's objects, as `muster.Client` returns them. Times are ISO 8601 text; sizes are bytes."""

from typing import Any, TypedDict


class Job(TypedDict):
    id: int
    name: str
    state: str
    reason: str
    owner: str
    queue: str
    priority: int
    time_limit: float | None
    spec: dict[str, Any]
    array: int | None
    array_index: int | None
    array_size: int | None
    attempt_count: int
    failures: int
    exit_code: int | None
    run: int
    step: int | None
    total_steps: int | None
    checkpoint_step: int | None
    metrics: dict[str, float | str]
    save_error: str
    lost_work: str
    sizes: list[int] | None
    size_reason: str
    submitted_at: str
    started_at: str | None
    ended_at: str | None
    not_before: str | None
    due_at: str | None
    expires_at: str | None
    status: dict[str, Any]
    warnings: list[str]


class Replica(TypedDict):
    id: int
    role: str
    index: int
    rank: int
    node: str
    devices: list[str]
    address: str | None
    state: str
    retired: bool
    exit_code: int | None
    signal: str
    killed: bool
    out_of_memory: bool
    error: str
    last_lines: str
    started_at: str | None
    ended_at: str | None
    log_size: int


class Attempt(TypedDict):
    number: int
    state: str
    outcome: str | None
    reason: str
    first_failure: Replica | None
    cluster_spec: dict[str, list[str]] | None
    run: int
    step: int | None
    total_steps: int | None
    step_seconds: float | None
    resumed_step: int | None
    checkpoint_step: int | None
    grace: float | None
    created_at: str
    released_at: str | None
    stopping_at: str | None
    ended_at: str | None
    replicas: list[Replica]


class Event(TypedDict):
    id: int
    at: str
    kind: str
    actor: str
    message: str
    job: int | None
    node: str


class Preemption(TypedDict):
    id: int
    job: int
    attempt: int
    cause: str
    reason: str
    actor: str
    beneficiary: int | None
    in_place: bool
    noticed_at: str
    deadline: str | None
    saved_at: str | None
    exited_at: str | None
    saved_step: int | None
    killed: bool
    lost_steps: int | None
    lost_seconds: float | None


class Answer(TypedDict):
    reason: str
    place_in_line: int | None
    start_estimate: str | None
    would_start: str | None


class Output(TypedDict):
    path: str
    size: int
    modified_at: str


class Outputs(TypedDict):
    results: list[Output]
    warnings: list[str]


class Usage(TypedDict):
    name: str
    allocated: float
    startup: float
    training: float
    saving: float
    redone: float
    hung: float
    unknown: float
    goodput: float | None


class Queue(TypedDict):
    name: str
    members: list[str]
    quota: int
    borrow_limit: int | None
    weight: float
    user_limit: int | None
    max_priority: int | None
    cpu_per_gpu: str
    memory_per_gpu: str
    default_time_limit: str | None
    max_time_limit: str | None
    max_grace: str
    container_rights: list[str]
    used: float
    running: int
    waiting: int


class Amounts(TypedDict):
    gpu: float
    cpu: float
    memory: int


class Device(TypedDict):
    index: int
    uuid: str
    model: str
    memory: int
    simulated: bool
    disabled: bool
    withheld: str
    utilisation: int | None
    memory_used: int | None
    allocated: float
    jobs: list[int]


class Node(TypedDict):
    id: int
    name: str
    state: str
    status: str
    reason: str
    address: str
    pool: str
    store_path: str
    capabilities: list[str]
    labels: dict[str, str]
    taints: list[str]
    rack: str
    heard_at: str
    capacity: Amounts
    allocated: Amounts
    foreign: Amounts
    devices: list[Device]


class Namespace(TypedDict):
    id: int
    token_name: str
    name: str
    queue: str
    owner: str


class Maintenance(TypedDict):
    id: int
    starts_at: str
    ends_at: str
    nodes: list[str]
    reason: str


class Finding(TypedDict):
    check: str
    ok: bool
    message: str


class Secret(TypedDict):
    name: str
    set_at: str


class Token(TypedDict):
    id: int
    name: str
    kind: str
    user: str
    created_at: str
    expires_at: str | None


class NewToken(Token):
    token: str


class Identity(TypedDict):
    user: str
    admin: bool
    queues: list[str]
    version: str
