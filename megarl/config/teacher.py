"""The config section for the teachers of on-policy distillation."""

from megarl.config.rollout import ServersConfig, Url
from megarl.config.section import Section


class TeacherSource(Section):
    """One teacher: a model that megarl serves, or servers that were started elsewhere."""

    path: str | None = None
    """A Hugging Face folder or hub name. It may be of another family, but needs the same vocabulary."""
    urls: list[Url] = []
    """SGLang servers that have the teacher already. `path` then serves only to check its vocabulary."""
    servers: ServersConfig = ServersConfig()


class TeacherConfig(TeacherSource):
    """`teacher`: the model that scores each sampled token, for `algorithm.distill_coef`."""

    by_source: dict[str, TeacherSource] = {}
    """The teacher of the rows of each `data_source`, with its own `path`, `urls` and `servers`."""

    @property
    def pools(self) -> dict[str, TeacherSource]:
        """Each distinct teacher, by the name that its servers and their logs begin with."""
        distinct: list[TeacherSource] = []
        for teacher in (self._default, *self.by_source.values()):
            if (teacher.path or teacher.urls) and teacher not in distinct:
                distinct.append(teacher)
        return {f"teacher{number or ''}": teacher for number, teacher in enumerate(distinct)}

    def pool_for(self, source: object) -> str | None:
        """The name of the teacher for a row with this `data_source`, or None if it has none."""
        teacher = self.by_source.get(str(source), self._default)
        return next((name for name, each in self.pools.items() if each == teacher), None)

    @property
    def _default(self) -> TeacherSource:
        return TeacherSource(path=self.path, urls=self.urls, servers=self.servers)
