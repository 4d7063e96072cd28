"""Precedence within a choice such as `agent`, whose settings can be set in three ways.

At equal priority a plain key overrides an option's section, which overrides `shared`. A value of
higher priority overrides all three, so the values that would shadow it are removed here.
"""

from collections.abc import Iterable

from exjax.runs.config.provenance import TrackedDict, iterate_leaves

SHARED = "shared"


def remove_shadowing_values(choice: TrackedDict, options: Iterable[str]) -> None:
    """Modifies `choice` in place. The result is valid for any option that is selected later."""
    sections = [name for name in (*options, SHARED) if isinstance(choice.get(name), TrackedDict)]
    # By setting and section: the group that has the value. The section None is the plain key.
    settings: dict[tuple[str, ...], dict[str | None, TrackedDict]] = {}
    for path, parent in iterate_leaves(choice):
        section, setting = (path[0], path[1:]) if path[0] in sections else (None, path)
        if setting != ("name",):
            settings.setdefault(setting, {})[section] = parent

    for setting, parents in settings.items():
        key = setting[-1]
        priorities = {name: parent.provenance[key].priority for name, parent in parents.items()}
        # A plain key and `shared` apply to every option, so they replace all lower priorities.
        min_priority = max(priorities.get(name, 0) for name in (None, SHARED))
        for name in [name for name in parents if priorities[name] < min_priority]:
            del parents.pop(name)[key]
        if None in parents and max(priorities.values()) > priorities[None]:
            # A section overrides the plain key, which remains the value for every other option.
            value, provenance = parents[None][key], parents[None].provenance[key]
            for name in (name for name in parents if priorities[name] == min_priority):
                del parents[name][key]
            target = choice
            for name in (SHARED, *setting[:-1]):
                target = target.ensure_group(name)
            target.set_value(key, value, provenance)

    # An emptied group such as `noising` would be an unknown setting of options that lack it.
    remove_empty_groups(choice)


def remove_empty_groups(group: TrackedDict) -> None:
    for key, value in list(group.items()):
        if isinstance(value, TrackedDict):
            remove_empty_groups(value)
            if not value:
                del group[key]
