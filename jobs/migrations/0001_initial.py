import datetime
import django.db.models.deletion
import django.utils.timezone
import jobs.models.job
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='Job',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=200)),
                ('spec_json', models.TextField(help_text='Text, because jsonb would reorder `env`, whose order matters.')),
                ('priority', models.IntegerField(default=0)),
                ('checkpoints', models.BooleanField(default=False)),
                ('key', models.CharField(default=jobs.models.job.new_key, editable=False, max_length=32)),
                ('idempotency_key', models.CharField(blank=True, max_length=255)),
                ('state', models.CharField(choices=[('queued', 'Queued'), ('starting', 'Starting'), ('running', 'Running'), ('stopping', 'Stopping'), ('suspended', 'Suspended'), ('succeeded', 'Succeeded'), ('failed', 'Failed'), ('cancelled', 'Cancelled')], default='queued', max_length=16)),
                ('goal', models.CharField(choices=[('run', 'Run'), ('suspend', 'Suspend'), ('cancel', 'Cancel')], default='run', max_length=16)),
                ('reason', models.TextField(blank=True, help_text='Why it waits, or why it ended.')),
                ('exit_code', models.PositiveSmallIntegerField(help_text='Of its first failure, once it has failed.', null=True)),
                ('submitted_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('queued_at', models.DateTimeField(default=django.utils.timezone.now, help_text='When it last joined the line.')),
                ('not_before', models.DateTimeField(help_text='The end of its back-off.', null=True)),
                ('started_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('attempt_count', models.PositiveIntegerField(default=0)),
                ('failures', models.PositiveIntegerField(default=0, help_text='Attempts charged to `retries`.')),
                ('run_seconds', models.FloatField(default=0, help_text='Running time of the attempts that have ended.')),
                ('checkpoint_step', models.BigIntegerField(null=True)),
                ('save_seconds', models.FloatField(default=0, help_text='The longest that it has needed to save and exit.')),
                ('pool', models.CharField(blank=True, help_text='Where it must resume.', max_length=128)),
                ('store', models.CharField(blank=True, help_text='The store that holds its checkpoints.', max_length=32)),
                ('owner', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='jobs', to=settings.AUTH_USER_MODEL)),
            ],
        ),
        migrations.CreateModel(
            name='Event',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at', models.DateTimeField(default=django.utils.timezone.now)),
                ('kind', models.CharField(max_length=40)),
                ('message', models.TextField()),
                ('actor', models.CharField(max_length=200)),
                ('node', models.CharField(blank=True, db_index=True, max_length=128)),
                ('user', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to=settings.AUTH_USER_MODEL)),
                ('job', models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='events', to='jobs.job')),
            ],
            options={
                'ordering': ['id'],
            },
        ),
        migrations.CreateModel(
            name='Attempt',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('number', models.PositiveIntegerField()),
                ('state', models.CharField(choices=[('starting', 'Starting'), ('running', 'Running'), ('stopping', 'Stopping'), ('ended', 'Ended')], default='starting', max_length=16)),
                ('token', models.CharField(default=jobs.models.job.new_key, editable=False, max_length=32)),
                ('cluster_spec', models.JSONField(null=True)),
                ('agreement', models.CharField(blank=True, max_length=300)),
                ('deadline', models.DateTimeField(db_index=True, help_text='Of the barrier, then of the time limit.', null=True)),
                ('stop_cause', models.CharField(blank=True, choices=[('succeeded', 'Succeeded'), ('failed', 'Failed'), ('preempted', 'Preempted'), ('resized', 'Resized'), ('node_lost', 'Node Lost'), ('hung', 'Hung'), ('start_failed', 'Start Failed'), ('timed_out', 'Timed Out'), ('cancelled', 'Cancelled')], max_length=16)),
                ('grace', models.FloatField(help_text='Seconds from the signal to SIGKILL.', null=True)),
                ('outcome', models.CharField(choices=[('succeeded', 'Succeeded'), ('failed', 'Failed'), ('preempted', 'Preempted'), ('resized', 'Resized'), ('node_lost', 'Node Lost'), ('hung', 'Hung'), ('start_failed', 'Start Failed'), ('timed_out', 'Timed Out'), ('cancelled', 'Cancelled')], max_length=16, null=True)),
                ('reason', models.TextField(blank=True)),
                ('setback', models.CharField(blank=True, choices=[('failure', 'Failure'), ('start', 'Start'), ('hang', 'Hang'), ('restart', 'Restart'), ('node', 'Node')], max_length=16)),
                ('progressed', models.BooleanField(default=False, help_text='It left work that the next attempt builds on.')),
                ('step', models.BigIntegerField(null=True)),
                ('resumed_step', models.BigIntegerField(null=True)),
                ('checkpoint_step', models.BigIntegerField(help_text='The last step that this attempt saved.', null=True)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('released_at', models.DateTimeField(null=True)),
                ('stopping_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('job', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='attempts', to='jobs.job')),
            ],
            options={
                'ordering': ['job_id', 'number'],
            },
        ),
        migrations.CreateModel(
            name='Queue',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.SlugField(max_length=63, unique=True)),
                ('max_grace', models.DurationField(default=datetime.timedelta(seconds=3600), help_text='The longest that a job may take to save once told to stop.')),
                ('members', models.ManyToManyField(blank=True, help_text="Members may submit here and see each other's jobs; admins always may. A job runs as its agent's Unix account, so add only people you would trust with that.", related_name='queues', to=settings.AUTH_USER_MODEL)),
            ],
            options={
                'ordering': ['name'],
            },
        ),
        migrations.AddField(
            model_name='job',
            name='queue',
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='jobs', to='jobs.queue'),
        ),
        migrations.CreateModel(
            name='Replica',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('role', models.CharField(max_length=32)),
                ('index', models.PositiveIntegerField()),
                ('rank', models.PositiveIntegerField()),
                ('key', models.CharField(default=jobs.models.job.new_key, help_text='Its name in the agent protocol.', max_length=32, unique=True)),
                ('node_name', models.CharField(max_length=128)),
                ('device_uuids', models.JSONField(default=list)),
                ('state', models.CharField(choices=[('pending', 'Pending'), ('registered', 'Registered'), ('running', 'Running'), ('stopping', 'Stopping'), ('exited', 'Exited'), ('unstarted', 'Unstarted'), ('lost', 'Lost')], default='pending', max_length=16)),
                ('observation_json', models.JSONField(help_text='What its agent last said of it.', null=True)),
                ('address', models.CharField(blank=True, max_length=255)),
                ('port', models.PositiveIntegerField(null=True)),
                ('side_port', models.PositiveIntegerField(null=True)),
                ('checkpoint_dir', models.TextField(blank=True)),
                ('output_dir', models.TextField(blank=True)),
                ('exit_code', models.PositiveSmallIntegerField(help_text='128 + N after signal N.', null=True)),
                ('signal', models.CharField(blank=True, max_length=255)),
                ('signalled', models.BooleanField(default=False, help_text='It had been told to stop.')),
                ('killed', models.BooleanField(default=False, help_text='It outlasted its grace.')),
                ('out_of_memory', models.BooleanField(default=False)),
                ('error', models.TextField(blank=True, help_text='Why it never started, or how it was lost.')),
                ('last_lines', models.TextField(blank=True)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('started_at', models.DateTimeField(null=True)),
                ('active_at', models.DateTimeField(help_text='Its last step, or the start of its silence.', null=True)),
                ('noticed_at', models.DateTimeField(null=True)),
                ('saved_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('attempt', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='replicas', to='jobs.attempt')),
            ],
            options={
                'ordering': ['attempt_id', 'rank', 'id'],
            },
        ),
        migrations.AddField(
            model_name='attempt',
            name='first_failure',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='jobs.replica'),
        ),
        migrations.CreateModel(
            name='Role',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=32)),
                ('min', models.PositiveIntegerField()),
                ('max', models.PositiveIntegerField()),
                ('count', models.PositiveIntegerField(help_text='The size to start at.')),
                ('pinned', models.BooleanField(default=False, help_text="Held at `count` by a user's `scale`.")),
                ('gpu_milli', models.BigIntegerField()),
                ('cpu_milli', models.BigIntegerField()),
                ('memory', models.BigIntegerField()),
                ('job', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='roles', to='jobs.job')),
            ],
            options={
                'ordering': ['id'],
            },
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['state', '-id'], name='job_by_state'),
        ),
        migrations.AddConstraint(
            model_name='job',
            constraint=models.UniqueConstraint(condition=models.Q(('idempotency_key', ''), _negated=True), fields=('owner', 'idempotency_key'), name='job_submitted_once'),
        ),
        migrations.AddConstraint(
            model_name='attempt',
            constraint=models.UniqueConstraint(fields=('job', 'number'), name='attempt_numbered_once'),
        ),
        migrations.AddConstraint(
            model_name='attempt',
            constraint=models.UniqueConstraint(condition=models.Q(('ended_at', None)), fields=('job',), name='one_live_attempt'),
        ),
        migrations.AddConstraint(
            model_name='role',
            constraint=models.UniqueConstraint(fields=('job', 'name'), name='role_named_once'),
        ),
    ]
