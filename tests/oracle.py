"""Says whether a program completes. It shares no code with rankcheck, or with the simulation."""


def completes(groups, programs):
    """Return True if every rank reaches its end and all calls that pair up are alike."""
    programs = [steps[: steps.index(("exit",))] if ("exit",) in steps else steps for steps in programs]
    places = [0] * len(programs)
    made = {}  # (stream, rank) -> the calls that it has made there, in order
    pending = [{} for _ in programs]

    def has_ended(stream, turn, needed):
        return all(len(made.get((stream, other), ())) > turn for other in needed)

    def begin(rank, step):
        if step[0] == "collective":
            _, group, op, size, root, _ = step
            stream, needed, content = group, groups[group], (op, size, root)
            if op == "gather" and needed[root] != rank:
                needed = [needed[root]]
        else:
            kind, group, peer, tag, content, _ = step
            stream, needed = (group, tag, (rank, peer) if kind == "send" else (peer, rank)), [peer]
        calls = made.setdefault((stream, rank), [])
        calls.append(content)
        return stream, len(calls) - 1, needed

    def advance(rank):
        step = programs[rank][places[rank]]
        if step[0] in ("collective", "send", "recv"):
            if step[-1] is not None:
                pending[rank][step[-1]] = begin(rank, step)
                return True
            blocking = ("at", places[rank])
            if blocking not in pending[rank]:
                pending[rank][blocking] = begin(rank, step)
            return has_ended(*pending[rank][blocking])
        return step[0] == "sleep" or has_ended(*pending[rank][step[1]])

    while True:
        before = sum(places), sum(map(len, made.values()))
        for rank, steps in enumerate(programs):
            while places[rank] < len(steps) and advance(rank):
                places[rank] += 1
        if before == (sum(places), sum(map(len, made.values()))):
            break
    seen = {}
    for (stream, _), calls in made.items():
        if any(seen.setdefault((stream, turn), content) != content for turn, content in enumerate(calls)):
            return False
    return all(place == len(steps) for place, steps in zip(places, programs))
