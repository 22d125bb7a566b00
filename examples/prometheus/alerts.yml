groups:
  - name: rigboot
    rules:
      - alert: RigbootHeadDown
        expr: up{job="rigboot"} == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "The head does not answer, so no node can boot." }

      - alert: RigbootGroupDown
        expr: |
          sum by (group) (rigboot_nodes{state=~"failed|stalled|offline"})
            / sum by (group) (rigboot_nodes{state!~"off|unseen|refused"}) > 0.1
        for: 10m
        labels: { severity: critical }
        annotations: { summary: "Over a tenth of group {{ $labels.group }} is down." }

      - alert: RigbootNodeDown
        expr: sum by (node, group) (rigboot_node_state{state=~"failed|stalled|offline"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "Run: rigboot node show {{ $labels.node }}" }

      - alert: RigbootWorkerCrashLooping
        expr: rigboot_node_crash_looping == 1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "A worker of {{ $labels.node }} keeps crashing." }

      - alert: RigbootDeviceHot
        expr: rigboot_device_temperature_celsius > 88
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.device }} of {{ $labels.node }} is at {{ $value }} degrees." }

      - alert: RigbootRolloutTurnedBack
        expr: sum(rigboot_rollout_state{state=~"rolling_back|rolled_back"}) > 0
        labels: { severity: warning }
        annotations: { summary: "Run: rigboot release status" }

      - alert: RigbootConfigurationRefused
        expr: rigboot_config_faulty == 1
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "Run: rigboot check" }

      - alert: RigbootHeadFault
        expr: rigboot_head_fault == 1
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "The head has the fault {{ $labels.kind }}. Run: rigboot node list" }
