<mujoco model="turtle">
  <!-- implicitfast integrates the servos' damping implicitly, which keeps this timestep stable. -->
  <option timestep="0.02" integrator="implicitfast"/>
  <default>
    <joint armature="0.02" range="-45 45"/>
    <geom contype="0" conaffinity="0" solref="0.04 1" friction="0.8" rgba="0.9 0.6 0.2 1"/>
    <position kp="8" kv="0.5" ctrlrange="-1 1" forcerange="-3 3"/>
    <default class="leg">
      <geom type="capsule" size="0.018" mass="0.1"/>
    </default>
    <default class="foot">
      <geom size="0.025" mass="0.05" contype="1" rgba="0.2 0.2 0.2 1"/>
    </default>
  </default>
  <asset>
    <texture name="grid" type="2d" builtin="checker" width="64" height="64" rgb1="0.8 0.8 0.8" rgb2="0.6 0.65 0.7"/>
    <material name="grid" texture="grid" texrepeat="2 2" texuniform="true"/>
  </asset>
  <worldbody>
    <light directional="true" dir="0 0.3 -1"/>
    <geom name="floor" type="plane" size="20 20 1" conaffinity="1" material="grid" rgba="1 1 1 1"/>
    <body name="torso" pos="0 0 0.145">
      <freejoint/>
      <camera name="side" mode="trackcom" pos="0 -0.9 0.45" xyaxes="1 0 0 0 1 2"/>
      <geom name="shell" type="ellipsoid" size="0.2 0.12 0.05" mass="1.5" rgba="0.2 0.5 0.3 1"/>
      <geom name="head" size="0.04" pos="0.22 0 0.02" mass="0.1"/>
      <body name="front_left" pos="0.13 0.08 0">
        <joint name="front_left_swing" axis="0 0 -1"/>
        <joint name="front_left_lift" axis="1 0 0"/>
        <geom class="leg" fromto="0 0 0 0 0.14 -0.12"/>
        <geom class="foot" pos="0 0.14 -0.12"/>
      </body>
      <body name="front_right" pos="0.13 -0.08 0">
        <joint name="front_right_swing" axis="0 0 1"/>
        <joint name="front_right_lift" axis="-1 0 0"/>
        <geom class="leg" fromto="0 0 0 0 -0.14 -0.12"/>
        <geom class="foot" pos="0 -0.14 -0.12"/>
      </body>
      <body name="rear_left" pos="-0.13 0.08 0">
        <joint name="rear_left_swing" axis="0 0 -1"/>
        <joint name="rear_left_lift" axis="1 0 0"/>
        <geom class="leg" fromto="0 0 0 0 0.14 -0.12"/>
        <geom class="foot" pos="0 0.14 -0.12"/>
      </body>
      <body name="rear_right" pos="-0.13 -0.08 0">
        <joint name="rear_right_swing" axis="0 0 1"/>
        <joint name="rear_right_lift" axis="-1 0 0"/>
        <geom class="leg" fromto="0 0 0 0 -0.14 -0.12"/>
        <geom class="foot" pos="0 -0.14 -0.12"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="front_left_swing"/>
    <position joint="front_left_lift"/>
    <position joint="front_right_swing"/>
    <position joint="front_right_lift"/>
    <position joint="rear_left_swing"/>
    <position joint="rear_left_lift"/>
    <position joint="rear_right_swing"/>
    <position joint="rear_right_lift"/>
  </actuator>
</mujoco>
