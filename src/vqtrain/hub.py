"""Downloads from the Hugging Face Hub, with a clear message for each kind of failure."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from vqtrain.errors import UsageError, first_line

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")


class HubUnreachable(UsageError):
    pass


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text))


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Convert the Hub client's errors about `what` to usage errors."""
    from huggingface_hub import errors

    try:
        yield
    except UsageError:
        raise
    except errors.GatedRepoError as error:
        raise UsageError(f"{what} is gated. Ask for access on its Hub page, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{what} has no such revision on the Hub. Check the tag, branch or commit.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"{what} was not found on the Hub. Check the name; if it is private, run `hf auth login`."
        ) from error
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise UsageError(f"The Hub refused access to {what}. Run `hf auth login` with a token for it.") from error
        if status == 429:
            raise HubUnreachable(
                f"The Hub is limiting requests for {what}. Wait a few minutes, or log in with `hf auth login`."
            ) from error
        if status == 404:
            raise UsageError(f"{what} was not found on the Hub ({first_line(error)}).") from error
        if isinstance(error, OSError) and error.filename:
            raise UsageError(
                f"Cannot store {what}: {error}. Free some space, or set HF_HOME to another disk."
            ) from error
        raise HubUnreachable(
            f"{what} is not cached, and the Hub is unreachable ({first_line(error)}). "
            "Check the network and HF_HUB_OFFLINE, or use a local copy."
        ) from error


def download_file(hub_id: str, name: str) -> Path:
    """One file of `USER/NAME` or `USER/NAME@REVISION`. Nothing is printed if the file is in the cache."""
    from huggingface_hub import hf_hub_download

    repo_id, _, revision = hub_id.partition("@")
    with explained(hub_id):
        return Path(hf_hub_download(repo_id, name, revision=revision or None))


def download_model(hub_id: str, patterns: list[str]) -> Path:
    """The folder that holds the matching files of `USER/NAME` or `USER/NAME@REVISION`."""
    from huggingface_hub import snapshot_download

    repo_id, _, revision = hub_id.partition("@")
    with explained(hub_id):
        # A pattern's star also matches slashes, and would fetch every checkpoint that was uploaded below.
        return Path(
            snapshot_download(repo_id, revision=revision or None, allow_patterns=patterns, ignore_patterns="*/*/*")
        )
