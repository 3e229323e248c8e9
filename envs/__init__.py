"""Benchmark environments, registered under OfflineEval/.

To add one, subclass `TabularEnv` in a new file, end it with `make_vec = vectorised(ItsEnv)`, and
name the file below. Entry points are strings, so a file is imported only when it is used.
"""

import gymnasium as gym

MODULES = {
    "TimeVarying": "time_varying",
    "Gridworld": "gridworld",
    "RandomMDP": "random_mdp",
    "ModelWin": "model_win",
    "ModelFail": "model_fail",
    "Graph": "graph",
    "RiverSwim": "river_swim",
}

for _name, _module in MODULES.items():
    gym.register(
        f"OfflineEval/{_name}-v0",
        entry_point=f"offline_eval.envs.{_module}:{_name}Env",
        vector_entry_point=f"offline_eval.envs.{_module}:make_vec",
    )
