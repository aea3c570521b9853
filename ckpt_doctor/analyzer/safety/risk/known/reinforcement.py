"""Known names of gymnasium and stable-baselines3."""

from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known.entry import Known

ENTRIES = (
    Known(
        "a space of gymnasium",
        usage.filled,
        """
        gymnasium.spaces.box: Box  gymnasium.spaces.dict: Dict  gymnasium.spaces.discrete: Discrete
        gymnasium.spaces.graph: Graph  gymnasium.spaces.multi_binary: MultiBinary
        gymnasium.spaces.multi_discrete: MultiDiscrete  gymnasium.spaces.oneof: OneOf
        gymnasium.spaces.sequence: Sequence  gymnasium.spaces.space: Space  gymnasium.spaces.text: Text
        gymnasium.spaces.tuple: Tuple
        """,
    ),
    Known(
        "the training state of stable-baselines3",
        usage.filled,
        """
        stable_baselines3.common.utils: ConstantSchedule FloatSchedule LinearSchedule
        stable_baselines3.common.vec_env.vec_normalize: VecNormalize
        stable_baselines3.common.noise: NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise
        stable_baselines3.her.her_replay_buffer: HerReplayBuffer
        stable_baselines3.common.running_mean_std: RunningMeanStd
        stable_baselines3.common.buffers: DictReplayBuffer DictRolloutBuffer NStepReplayBuffer ReplayBuffer
            RolloutBuffer
        """,
    ),
    Known(
        "a policy of stable-baselines3",
        usage.filled,
        """
        stable_baselines3.common.policies: ActorCriticCnnPolicy ActorCriticPolicy MultiInputActorCriticPolicy
        stable_baselines3.common.torch_layers: CombinedExtractor FlattenExtractor NatureCNN
        stable_baselines3.dqn.policies: CnnPolicy DQNPolicy MultiInputPolicy
        stable_baselines3.sac.policies: CnnPolicy MultiInputPolicy SACPolicy
        stable_baselines3.td3.policies: CnnPolicy MultiInputPolicy TD3Policy
        """,
    ),
    Known("a setting of stable-baselines3", usage.built, "stable_baselines3.common.type_aliases: TrainFreq"),
    Known("an enum of stable-baselines3", usage.member, "stable_baselines3.common.type_aliases: TrainFrequencyUnit"),
)
