"""The page's controls. Each tab turns its controls into the options of one `sample` command."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr

from ksd_tf.commands.explorer import Explorer
from ksd_tf.config.defaults import Values
from ksd_tf.errors import UserError
from ksd_tf.explore import views

type Controls = dict[Any, Any]  # each Gradio component's current value
type OptionsGetter = Callable[[Controls], Values]

DIRECTION_SLIDER_COUNT, MAX_OFFSET = 8, 4
GRID_PIXEL_BUDGET = 2**18
REFRESH_SECONDS, VIDEO_VARIATION = 5, 0.3
FROM_SEED, FROM_PROJECTION = "Seed", "Projected image"
# Gradio's queue polls every 50 ms, so that slider events skip it.
IMMEDIATE = {"queue": False, "show_progress": "hidden", "trigger_mode": "always_last"}
# The download link takes the image's data URI, so that a slider event sends it only once.
VIEW_CLICK_SCRIPT = """element.addEventListener('click', (event) => {
    const button = event.target.closest('[data-seed]');
    if (button) trigger('click', {seed: button.dataset.seed});
    if (event.target.matches('a.download')) event.target.href = element.querySelector('img').src;
});"""


def create_page(explorer: Explorer, directory: Path) -> gr.Blocks:
    """Build the page for `explorer`. Projections are kept in `directory`."""
    with gr.Blocks(title="ksd-tf explore", analytics_enabled=False) as blocks:
        _Page(explorer, directory, blocks)
    return blocks


class _Page:
    """Creates the components and their event handlers, inside a `gr.Blocks` context."""

    def __init__(self, explorer: Explorer, directory: Path, blocks: gr.Blocks) -> None:
        self._explorer, self._directory = explorer, directory
        class_names = explorer.run.data.class_names
        with gr.Row():
            header = gr.HTML(elem_id="header")
            reload_button = gr.Button(
                "Load the latest checkpoint", scale=0, min_width=240, size="md"
            )
        with gr.Row():
            self._class = gr.Dropdown(
                [(name, index) for index, name in enumerate(class_names)],
                value=0 if class_names else None,
                label="Class",
                visible=bool(class_names),
            )
            self._truncation = _create_slider("Truncation", 0, 1.5, 1)
            self._seed = _create_seed_input("Seed to edit or blend", 0)
            self._source = gr.Radio(
                [FROM_SEED, FROM_PROJECTION], value=FROM_SEED, label="Start from", visible=False
            )
        self._latents = gr.State(None)
        self._sliders: list[gr.Slider] = []
        self._stages = gr.CheckboxGroup(
            label="Style mixing: blend only these stages (0 is the coarsest)", render=False
        )
        model_outputs = [header, self._stages]
        self._controls: dict[Any, None] = {}  # an ordered set
        self._views: dict[str, tuple[gr.HTML, gr.HTML, OptionsGetter]] = {}
        self._active_tab = gr.Textbox("browse", visible="hidden")
        with gr.Tabs(selected="browse") as self._tabs:
            self._add_browse_tab()
            self._add_edit_tab()
            self._add_blend_tab()
            self._add_project_tab()
            self._add_training_tab()
        for tab in self._tabs.children:
            tab.select(None, None, self._active_tab, js=f"() => '{tab.id}'")
        model_outputs += self._sliders
        # One handler for all tabs, so that a control that they share sends one request.
        controls = [*self._controls, self._active_tab]
        outputs = [component for view in self._views.values() for component in view[:2]]
        arguments = self._render_active_view, {*controls, self._latents}, outputs
        gr.on([control.change for control in controls], *arguments, **IMMEDIATE)
        blocks.load(self._describe_model, None, model_outputs).then(*arguments, **IMMEDIATE)
        reload_button.click(self._reload_model, None, model_outputs).then(*arguments, **IMMEDIATE)

    def _add_browse_tab(self) -> None:
        count = 9 if 9 * self._explorer.run.image_spec.pixel_count <= GRID_PIXEL_BUDGET else 4

        def get_options(controls: Controls) -> Values:
            options = {"seed": controls[first_seed] or 0, "count": count}
            return self._get_shared_options(controls) | options

        def edit_seed(event: gr.EventData) -> tuple[int, str, gr.Tabs, str]:
            return int(event.seed), FROM_SEED, gr.Tabs(selected="edit"), "edit"

        with gr.Tab("Browse", id="browse") as tab, gr.Row():
            with gr.Column():
                first_seed = _create_seed_input("First seed", 0)
                with gr.Row():
                    for text, step in (("Previous", -count), ("Next", count)):
                        script = f"(seed) => (seed ?? 0) + {step}"
                        gr.Button(text).click(None, first_seed, first_seed, js=script)
                gr.Markdown("Select an image to edit it.")
            view = self._add_view(tab, [first_seed], get_options, get_options)
        outputs = [self._seed, self._source, self._tabs, self._active_tab]
        view.click(edit_seed, None, outputs, **IMMEDIATE)

    def _add_edit_tab(self) -> None:
        def get_options(controls: Controls) -> Values:
            offsets = (controls[slider] for slider in self._sliders)
            directions = {index: offset for index, offset in enumerate(offsets) if offset}
            return self._get_image_options(controls) | {"directions": directions}

        def get_video_options(controls: Controls) -> Values:
            options = get_options(controls)
            return options if options["directions"] else options | {"variation": VIDEO_VARIATION}

        with gr.Tab("Edit", id="edit") as tab, gr.Row():
            with gr.Column():
                for index in range(DIRECTION_SLIDER_COUNT):
                    slider = _create_slider(f"Direction {index}", -MAX_OFFSET, MAX_OFFSET, 0)
                    self._sliders.append(slider)
            self._add_view(tab, self._sliders, get_options, get_video_options)

    def _add_blend_tab(self) -> None:
        def get_options(controls: Controls) -> Values:
            return self._get_image_options(controls) | {
                "mix_seed": controls[second_seed] or 0,
                "mix_fraction": controls[fraction],
                "mix_stages": controls[self._stages] or None,
            }

        def get_video_options(controls: Controls) -> Values:
            return get_options(controls) | {"mix_fraction": 1}

        with gr.Tab("Blend", id="blend") as tab, gr.Row():
            with gr.Column():
                second_seed = _create_seed_input("Second seed", 1)
                fraction = _create_slider("Blend", 0, 1, 0.5)
                self._stages.render()
            controls = [second_seed, fraction, self._stages]
            self._add_view(tab, controls, get_options, get_video_options)

    def _add_project_tab(self) -> None:
        def project_upload(upload: str, class_index: int | None) -> tuple[str, Any, Any]:
            label = self._get_class_name(class_index)
            fragment, latents = views.render_projection(
                self._explorer, Path(upload), label, self._directory
            )
            if latents is None:
                return fragment, gr.skip(), gr.skip()
            return fragment, latents, gr.Radio(value=FROM_PROJECTION, visible=True)

        with gr.Tab("Project", id="project"):
            button = gr.UploadButton("Upload an image to project")
            view = gr.HTML(elem_id="project-view", min_height=100)
        button.upload(project_upload, [button, self._class], [view, self._latents, self._source])

    def _add_training_tab(self) -> None:
        def render_training(active_tab: str) -> Any:
            return views.render_training(self._explorer) if active_tab == "training" else gr.skip()

        with gr.Tab("Training", id="training"):
            view, timer = gr.HTML(elem_id="training-view"), gr.Timer(REFRESH_SECONDS)
        triggers = [self._active_tab.change, timer.tick]
        gr.on(triggers, render_training, self._active_tab, view, **IMMEDIATE)

    def _add_view(
        self,
        tab: gr.Tab,
        tab_controls: list[Any],
        get_options: OptionsGetter,
        get_video_options: OptionsGetter,
    ) -> gr.HTML:
        """Add a column with the tab's images, and buttons for their video and nearest images."""
        with gr.Column():
            view = gr.HTML(
                elem_id=f"{tab.id}-view", js_on_load=VIEW_CLICK_SCRIPT, apply_default_css=False
            )
            with gr.Row():
                nearest_button = gr.Button("Nearest training images", size="md")
                video_button = gr.Button("Make a video", size="md")
            details = gr.HTML(elem_id=f"{tab.id}-details", min_height=60)
        controls = [self._class, self._truncation, self._seed, self._source, *tab_controls]
        inputs = {*controls, self._latents}
        self._controls |= dict.fromkeys(controls)
        self._views[tab.id] = view, details, get_options
        nearest_button.click(
            lambda values: views.render_nearest(self._explorer, get_options(values)),
            inputs,
            details,
        )
        video_button.click(
            lambda values: views.render_video(self._explorer, get_video_options(values)),
            inputs,
            details,
        )
        return view

    def _render_active_view(self, controls: Controls) -> Any:
        if controls[self._active_tab] not in self._views:
            return gr.skip()
        view, details, get_options = self._views[controls[self._active_tab]]
        return {view: views.render_images(self._explorer, get_options(controls)), details: ""}

    def _get_class_name(self, index: int | None) -> str | None:
        return None if index is None else self._explorer.run.data.class_names[index]

    def _get_shared_options(self, controls: Controls) -> Values:
        label = self._get_class_name(controls[self._class])
        return {"label": label, "truncation": controls[self._truncation]}

    def _get_image_options(self, controls: Controls) -> Values:
        options = self._get_shared_options(controls)
        if controls[self._source] == FROM_PROJECTION:
            return options | {"latents": controls[self._latents]}
        return options | {"seeds": [controls[self._seed] or 0]}

    def _describe_model(self) -> list[Any]:
        """Return the header, and the stage and direction controls that the generator supports."""
        try:
            stage_count = self._explorer.model.sampler.stage_count
            direction_count = len(self._explorer.directions)
        except UserError:  # there is no checkpoint yet, which the header says
            stage_count, direction_count = 0, DIRECTION_SLIDER_COUNT
        return [
            views.render_header(self._explorer),
            gr.CheckboxGroup(choices=list(range(stage_count)), visible=bool(stage_count)),
            *(gr.Slider(visible=index < direction_count) for index in range(len(self._sliders))),
        ]

    def _reload_model(self) -> list[Any]:
        self._explorer.reload()
        return self._describe_model()


def _create_slider(label: str, minimum: float, maximum: float, value: float) -> gr.Slider:
    return gr.Slider(minimum, maximum, value, step=0.05, label=label)


def _create_seed_input(label: str, value: int) -> gr.Number:
    return gr.Number(value, label=label, precision=0)
