"""Uploading a finished policy, with a model card."""

import json
import tempfile
from pathlib import Path
from typing import Any

from vqtrain import console, hub
from vqtrain.checkpoints import CONFIG, POLICY_CHECKSUMS, TRAIN_CONFIG, WEIGHTS
from vqtrain.config.commands import DatasetConfig
from vqtrain.config.policy import PolicyConfig
from vqtrain.config.privacy import without_local_paths
from vqtrain.errors import UsageError, first_line
from vqtrain.files import json_bytes, read_json
from vqtrain.policy_io import native
from vqtrain.policy_io.lookup import read_folder

_IMAGENET_TERMS = (
    "## Pretrained weights\n\nThe camera encoder holds weights that were trained on ImageNet. ImageNet's terms allow "
    "only non-commercial research and education. It is not clear whether these terms apply to trained weights, so "
    "assume that they do. For commercial use, train with `--policy.pretrained_backbone_weights=null`."
)


def check_credentials(config: PolicyConfig) -> None:
    from huggingface_hub import HfApi, get_token

    repo_id = config.repo_id or ""
    alternative = "or remove --policy.push_to_hub"
    if not hub.is_hub_id(repo_id) or "@" in repo_id:
        raise UsageError(f"--policy.repo_id takes USER/NAME, not '{repo_id}'.")
    if not get_token():
        raise UsageError(f"Uploading needs a Hub token. Run `hf auth login` or set HF_TOKEN, {alternative}.")
    try:
        account = HfApi().whoami()
    except Exception as error:
        raise UsageError(
            f"The Hub did not confirm the token ({first_line(error)}). "
            f"Check the network and run `hf auth login`, {alternative}."
        ) from error
    if not _can_write(account.get("auth", {}).get("accessToken", {}), repo_id):
        raise UsageError(
            f"The Hub token can only read {repo_id}. Run `hf auth login` with one that can write, {alternative}."
        )
    owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
    if repo_id.partition("/")[0].lower() not in map(str.lower, owners):
        raise UsageError(
            f"The Hub token cannot write to {repo_id}. --policy.repo_id must begin with {' or '.join(owners)}."
        )
    _refuse_if_public(config)


def _refuse_if_public(config: PolicyConfig) -> None:
    """The Hub would silently accept a private upload to a public repository, and leave it public."""
    from huggingface_hub import HfApi, errors

    if config.private is False:
        return
    with hub.explained(f"The repository {config.repo_id}"):
        try:
            is_public = not HfApi().model_info(config.repo_id or "", timeout=30).private
        except errors.RepositoryNotFoundError:
            return
    if is_public:
        raise UsageError(
            f"{config.repo_id} is public, and the policy holds images of your scene. Make it private in its settings "
            "on the Hub, choose another --policy.repo_id, or publish with --policy.private=false."
        )


def _can_write(token: dict[str, Any], repo_id: str) -> bool:
    if token.get("role") != "fineGrained":
        return token.get("role") != "read"
    names = (repo_id.lower(), repo_id.lower().partition("/")[0])
    scopes = token.get("fineGrained", {}).get("scoped", [])
    return any(
        "repo.write" in s.get("permissions", []) and s["entity"].get("name", "").lower() in names for s in scopes
    )


def _starts_from_imagenet(config: PolicyConfig) -> bool:
    """A fine-tune does not know where its policy's ResNet came from, so it is assumed to be from ImageNet."""
    is_default = config.pretrained_backbone_weights == "auto" or "in1k" in (config.pretrained_backbone_weights or "")
    return is_default and (config.has_default_encoder or (config.has_resnet and config.takes_pretrained_weights))


def _code_block(language: str, text: str) -> str:
    # Longer than any run of backticks inside, so that users' text cannot end the block.
    fence = "`" * max(3, text.count("`") + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def model_card(
    folder: Path, config: PolicyConfig, dataset: DatasetConfig, step: int, lines: list[dict[str, Any]]
) -> str:
    from huggingface_hub import ModelCardData

    features = read_json(folder / CONFIG)["features"]
    roots = _as_list(dataset.root)
    ids = [] if roots else _as_list(dataset.repo_id)
    header = ModelCardData(
        library_name="vqtrain",
        pipeline_tag="robotics",
        license=config.license,
        datasets=[name for name in ids if hub.is_hub_id(name)] or None,
        tags=["robotics", "vqbet", *(config.tags or [])],
    )
    rows = [["data", ", ".join(ids + [root.name for root in roots])], ["fps", str(features["fps"])]]
    rows += [["camera", f"{camera['key']}: {camera['recorded']}"] for camera in features["cameras"]]
    rows += [
        [kind[:-1], f"{v['key']}: {', '.join(v['names'])}"] for kind in ("states", "actions") for v in features[kind]
    ]
    rows += [["task", task] for task in features.get("tasks", [])]
    last: dict[str, Any] = next((line for line in reversed(lines) if "loss" not in line and line["step"] == step), {})
    scores = [
        [name, json.dumps(value)]
        for name, value in last.items()
        if name not in ("phase", "joints", "cameras", "tasks", "changes")
    ]
    usage = (
        f"from vqtrain import Policy\n\npolicy = Policy.from_pretrained({config.repo_id!r})\n"
        "policy.reset()\naction = policy.select_action(observation)  # a dict of the cameras and states above"
    )
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# VQ-BeT policy\n\nTrained with vqtrain for {step:,} steps.",
        f"## Data\n\n{_code_block('text', console.table(rows))}",
        "## What the policy stores from the recordings",
        "The tasks' sentences, the joints' names and ranges, a 12 by 12 thumbnail of each "
        "camera, an image or the edges of its usual scene, samples of the demonstrated paths, and the states and "
        "keypoints of up to 2,048 timesteps.",
        *([_IMAGENET_TERMS] if features["cameras"] and _starts_from_imagenet(config) else []),
        f"## Scores\n\n{_code_block('text', console.table(scores)) if scores else 'The policy was not evaluated.'}",
        f"## Loading it\n\n{_code_block('python', usage)}",
        f"## Config\n\n{_code_block('json', json.dumps(read_json(folder / CONFIG)['policy'], indent=2))}",
    ]
    return "\n\n".join(sections) + "\n"


def push(folder: Path, config: PolicyConfig, dataset: DatasetConfig, step: int, lines: list[dict[str, Any]]) -> bool:
    """Whether the upload succeeded. A failure is only a warning: the policy is safe on disk."""
    from huggingface_hub import CommitOperationAdd, HfApi

    repo_id = config.repo_id or ""
    try:
        saved = read_folder(folder)
        with tempfile.TemporaryDirectory() as staging:
            native.write_policy(Path(staging), saved)
            files = [
                CommitOperationAdd(name, Path(staging, name).read_bytes())
                for name in (CONFIG, WEIGHTS, POLICY_CHECKSUMS)
            ]
            card = model_card(Path(staging), config, dataset, step, lines)
        files.append(
            CommitOperationAdd(TRAIN_CONFIG, json_bytes(without_local_paths(read_json(folder / TRAIN_CONFIG))))
        )
        files.append(CommitOperationAdd("README.md", card.encode()))
        _refuse_if_public(config)
        HfApi().create_repo(repo_id, private=config.private is not False, exist_ok=True)
        HfApi().create_commit(repo_id, files, commit_message=f"Upload the policy of step {step}")
    except Exception as error:
        console.warn(f"The upload to {repo_id} failed ({first_line(error)}). Run again with --resume=true to retry it.")
        return False
    console.say(f"Uploaded to {repo_id}.")
    return True
