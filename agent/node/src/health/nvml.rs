//! NVIDIA's management library, which is loaded only if the node has it.

use std::time::Duration;

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{EventSet, Nvml};
use reknit_protocol::{HealthIssue, Need, Source};

use super::chart::Chart;
use super::{Device, Shift, xid};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The driver's own name for it. The one without a version comes only with development packages.
const LIBRARY: &str = "libnvidia-ml.so.1";
const MAX_EVENTS_IN_A_LOOK: usize = 256;

pub(super) fn watch(shift: &mut Shift, with_xids: bool) -> Result<(), String> {
    let nvml = Nvml::builder().lib_path(LIBRARY.as_ref()).init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => format!("{LIBRARY} is not installed"),
        error => error.to_string(),
    })?;
    let count = nvml.device_count().map_err(|error| error.to_string())?;
    if count == 0 {
        return Err("it finds no GPU".into());
    }
    // A registration that fails takes its set with it, so each GPU has its own.
    let subscribe = |index| {
        let set = nvml.create_event_set().ok()?;
        Some((
            index,
            nvml.device_by_index(index)
                .ok()?
                .register_events(EventTypes::CRITICAL_XID_ERROR, set)
                .ok()?,
        ))
    };
    let events: Vec<_> = (0..count).filter(|_| with_xids).filter_map(subscribe).collect();
    let mut ecc_errors = vec![None; count as usize];
    // A GPU that is lost no longer says.
    let minor = |index| nvml.device_by_index(index).and_then(|gpu| gpu.minor_number()).ok();
    let gpus: Vec<Device> = (0..count).map(minor).map(Device::gpu).collect();
    shift.repeat(LOOK_EVERY, |chart| {
        events.iter().for_each(|(index, set)| read_xids(*index, gpus[*index as usize], set, chart));
        for (index, known) in (0..count).zip(&mut ecc_errors) {
            let problem = look(&nvml, index, known, chart);
            chart.note_device(
                Source::Nvml,
                &index.to_string(),
                Some(gpus[index as usize]),
                problem.map(|(need, what)| (need, format!("GPU {index} {what}"))),
            );
        }
    })
}

fn read_xids(index: u32, gpu: Device, set: &EventSet<'_>, chart: &Chart) {
    for event in std::iter::from_fn(|| set.wait(0).ok()).take(MAX_EVENTS_IN_A_LOOK) {
        if let Some(XidError::Value(code)) = event.event_data
            && let Some(health_issue) =
                xid::health_issue(Source::Nvml, code as u32, None, &format!("GPU {index}"))
        {
            chart.happen(health_issue, Some(gpu));
        }
    }
}

/// Any other error, such as a query that this GPU does not support, says nothing of its health.
fn look(
    nvml: &Nvml,
    index: u32,
    known_errors: &mut Option<u64>,
    chart: &Chart,
) -> Option<(Need, &'static str)> {
    let reasons = nvml.device_by_index(index).and_then(|gpu| {
        let errors = gpu.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).ok();
        if known_errors.is_some() && errors > *known_errors {
            let message = format!("GPU {index} has had an uncorrected memory error");
            // The Xid that comes with it says whether it was contained.
            chart.happen(HealthIssue::new(Source::Nvml, Need::Look, &message), None);
        }
        *known_errors = errors.or(*known_errors);
        gpu.current_throttle_reasons()
    });
    let by_hardware =
        ThrottleReasons::HW_THERMAL_SLOWDOWN | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN;
    match reasons {
        Err(NvmlError::GpuLost) => Some((Need::Reboot, "is lost, which needs a reboot")),
        Err(NvmlError::ResetRequired) => Some((Need::Reset, "needs a reset")),
        Ok(reasons) if reasons.intersects(by_hardware) => {
            Some((Need::Look, "is slowed down for heat or power"))
        }
        _ => None,
    }
}
