//! The nodes of a CUDA graph that is being captured. The GPU's context must be current.

use std::ptr::{null, null_mut};

use warpwire_bootstrap::Result;

use super::event::Event;
use crate::cuda::{Handle, cu, cu_get, sys};

pub(crate) type Node = Handle<sys::CUgraphNode_st>;

/// A capture that is under way on a stream. Nodes passed to its methods must belong to its graph.
#[derive(Clone, Copy)]
pub(crate) struct Capture {
    /// The driver's id for the capture, which is unique in the process.
    pub(crate) id: u64,
    pub(crate) graph: sys::CUgraph,
    stream: sys::CUstream,
}

impl Capture {
    pub(crate) fn of(stream: Handle<sys::CUstream_st>) -> Result<Option<Self>> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut capture = Self { id: 0, graph: null_mut(), stream: stream.0 };
        // SAFETY: the stream is valid, and the other results are optional.
        unsafe {
            cu!(cuStreamGetCaptureInfo_v2(
                stream.0,
                &raw mut status,
                &raw mut capture.id,
                &raw mut capture.graph,
                null_mut(),
                null_mut()
            ))
        }?;
        let active = status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        Ok(active.then_some(capture))
    }

    /// Returns the nodes on which the stream's next node will depend.
    pub(crate) fn ends(&self) -> Result<Vec<Node>> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut nodes, mut count) = (null(), 0);
        // SAFETY: the list is valid until the next call on the stream.
        unsafe {
            cu!(cuStreamGetCaptureInfo_v2(
                self.stream,
                &raw mut status,
                null_mut(),
                null_mut(),
                &raw mut nodes,
                &raw mut count
            ))?;
            Ok((0..count).map(|index| Handle(nodes.add(index).read())).collect())
        }
    }

    /// Makes the stream's later nodes wait for `event`, as it is when the graph is launched.
    pub(crate) fn wait_for_event(&self, event: &Event) -> Result<()> {
        let external = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;
        // SAFETY: the stream and the event are valid.
        unsafe { cu!(cuStreamWaitEvent(self.stream, event.handle.0, external)) }
    }

    /// Makes the stream's later nodes follow `nodes` too.
    pub(crate) fn wait_for_nodes(&self, nodes: &[Node]) -> Result<()> {
        let add = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_ADD_CAPTURE_DEPENDENCIES;
        let ends = self.ends()?;
        nodes.iter().filter(|node| !ends.contains(node)).try_for_each(|node| {
            let mut node = node.0;
            // SAFETY: the node is this graph's.
            unsafe {
                cu!(cuStreamUpdateCaptureDependencies(self.stream, &raw mut node, 1, add as u32))
            }
        })
    }

    /// Adds a node that records `event` after `nodes`. No other node follows it.
    pub(crate) fn add_record(&self, event: &Event, nodes: &[Node]) -> Result<Node> {
        // SAFETY: the graph and the event are valid.
        let record =
            unsafe { cu_get!(cuGraphAddEventRecordNode(self.graph, null(), 0, event.handle.0)) };
        let record = Handle(record?);
        self.move_node(record, &[], nodes).map(|()| record)
    }

    /// Makes `node` follow `new` in place of `old`.
    pub(crate) fn move_node(&self, node: Node, old: &[Node], new: &[Node]) -> Result<()> {
        // SAFETY: the nodes are this graph's, whose edges may be changed during its capture.
        unsafe {
            for before in old {
                cu!(cuGraphRemoveDependencies(self.graph, &before.0, &node.0, 1))?;
            }
            for before in new {
                cu!(cuGraphAddDependencies(self.graph, &before.0, &node.0, 1))?;
            }
        }
        Ok(())
    }
}
