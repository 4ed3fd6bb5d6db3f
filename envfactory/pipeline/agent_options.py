"""The options that some multi-agent envs reject, with the alternative for each."""

from envfactory.config.options import Options
from envfactory.core.errors import OptionError


def reject_action_changes(options: Options, subject: str) -> None:
    """Raise OptionError if `options` would apply other actions than those that were checked against the masks.

    Args:
        options: The options of the run.
        subject: The kind of env, for the message.
    """
    requests = {
        "addl_repeat_count": (options.repeat > 1, "Remove it, and repeat legal actions in the policy."),
        "action_delay": (options.action_delay, "Remove it, and delay the observations in the policy."),
        "action_fn": (options.action_fn is not None, "Apply the function to the actions before step."),
    }
    for name, (is_requested, alternative) in requests.items():
        if is_requested:
            raise OptionError(
                f"{name} is not supported in {subject}, where an action is valid only for the agent and the position "
                f"that it was chosen for. {alternative}"
            )
