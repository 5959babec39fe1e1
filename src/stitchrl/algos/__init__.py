"""One file for each method. Importing it registers the method."""

from stitchrl.algos import (  # noqa: F401
    aac,
    aem,
    bc,
    bcq,
    cql,
    dqn,
    dt,
    edt,
    iql,
    qdt,
    qedt,
    qrdqn,
    rebrac,
    rem,
    s4rl,
    svg,
    td3bc,
    tsbc,
)
