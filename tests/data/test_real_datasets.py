import numpy as np
import pytest

from support import assert_same_weights, followed, load, metrics, tiny

pytestmark = pytest.mark.slow

FRANKA = "--dataset.action_keys=action.joints,action.gripper_close --dataset.state_keys=state.joints"


@pytest.mark.parametrize(
    ("name", "flags", "said"),
    [
        ("pusht", "", "96x96, resized to 144x144, cropped to 126x126"),
        ("pusht_keypoints", "", "observation.environment_state (16)"),
        ("cr5_banana_v21", "--dataset.episodes=[22,23]", "480x640, resized to 144x192, cropped to 126x168"),
        ("gr1_v20", "", "no files for observation.images.egoview"),
        ("franka_3cam_v21", f"{FRANKA} --dataset.episodes=[2]", "video.base_view_2"),
        ("b601_state_v30", "", "1 episode, 871 timesteps"),
        ("koch_no_video_v21", "--dataset.camera_keys=[]", "5 episodes, 1,217 timesteps"),
        ("tiny_images_v21", "", "2 episodes, 6 timesteps"),
        ("tiny_video_v30", "", "2 episodes, 6 timesteps"),
    ],
)
def test_it_trains(cli, real_data, name, flags, said):
    assert said in cli(*tiny(real_data / name, "run", steps=102), *flags.split(), "--policy.n_vqvae_training_steps=100")
    errors = [line["reconstruction_loss"] for line in metrics("run")[:100]]
    assert np.mean(errors[-15:]) < 0.95 * np.mean(errors[:15])


@pytest.mark.parametrize(
    ("name", "flags", "remedy"),
    [
        ("franka_3cam_v21", "", "action.joints, action.gripper_width"),
        ("franka_3cam_v21", FRANKA, "--dataset.camera_keys='[video.ego_view]'"),
        ("franka_3cam_v21", FRANKA, "--dataset.exclude_episodes='[0,1,3]'"),
        ("koch_no_video_v21", "", "--dataset.camera_keys='[]'"),
    ],
)
def test_it_is_refused_with_the_remedy(cli, real_data, name, flags, remedy):
    assert remedy in cli(*tiny(real_data / name, "run"), *flags.split(), status=2)


def test_the_same_episodes_in_two_formats_train_to_the_same_weights(cli, real_data):
    for name in ("cr5_v21", "cr5_v30"):
        cli(*tiny(real_data / name, name))
    assert_same_weights("cr5_v21", "cr5_v30")


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("pusht_keypoints", [0, 1]),
        ("koch_no_video_v21", [0, 1, 2, 3, 4, None]),  # The last turns a screwdriver, at a speed.
        ("b601_state_v30", [0, 1, 2, 3, 4, 5, 6]),
        ("cr5_banana_v21", [None] * 7),
    ],
)
def test_position_targets_are_told_from_velocities(real_data, name, targets):
    dataset = load(real_data / name, camera_keys=[])
    assert followed(dataset) == targets
