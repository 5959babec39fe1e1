"""One file for each method. Importing it registers the method."""

from stitchrl.algos import aem, bc, bcq, cql, dqn, dt, edt, iql, qdt, qrdqn, rebrac, rem, s4rl, td3bc, tsbc  # noqa: F401
