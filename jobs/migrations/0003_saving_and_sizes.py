from django.db import migrations, models


def carry_over(apps, schema_editor):
    """Only the runtime reports steps, so they are evidence of saving."""
    jobs = apps.get_model("jobs", "Job").objects
    stepped = apps.get_model("jobs", "Attempt").objects.exclude(step=None)
    stepped.filter(job__checkpoints=True).update(shown_saving=True)
    last_step = stepped.filter(job=models.OuterRef("pk")).order_by("-number").values("step")[:1]
    jobs.filter(pk__in=stepped.values("job")).update(
        step=models.Subquery(last_step), shown_saving=models.F("checkpoints")
    )
    jobs.filter(missed_save=True, checkpoints=True).update(lost_work="It was killed before it could save.")
    schema_editor.connection.check_constraints()  # PostgreSQL alters no table that has checks pending


class Migration(migrations.Migration):

    dependencies = [
        ('jobs', '0002_default_queue'),
    ]

    operations = [
        migrations.AddField(
            model_name='attempt',
            name='run',
            field=models.BigIntegerField(default=1, help_text="Which of the job's training runs the steps are of."),
        ),
        migrations.AddField(
            model_name='attempt',
            name='shown_saving',
            field=models.BooleanField(default=False, help_text='It has given evidence that it saves.'),
        ),
        migrations.AddField(
            model_name='attempt',
            name='total_steps',
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name='job',
            name='lost_work',
            field=models.TextField(blank=True, help_text='What a stop cost it, until it saves on a notice.'),
        ),
        migrations.AddField(
            model_name='job',
            name='metrics',
            field=models.JSONField(default=dict, help_text='The latest value of each that it has logged.'),
        ),
        migrations.AddField(
            model_name='job',
            name='run',
            field=models.BigIntegerField(default=1, help_text='Which of its training runs the steps are of.'),
        ),
        migrations.AddField(
            model_name='job',
            name='save_error',
            field=models.TextField(blank=True, help_text='Why its latest save failed, until one succeeds.'),
        ),
        migrations.AddField(
            model_name='job',
            name='shown_saving',
            field=models.BooleanField(default=False, help_text='Some attempt gave evidence that it saves.'),
        ),
        migrations.AddField(
            model_name='job',
            name='size_limit_json',
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name='job',
            name='step',
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name='job',
            name='total_steps',
            field=models.BigIntegerField(null=True),
        ),
        migrations.AlterField(
            model_name='attempt',
            name='setback',
            field=models.CharField(blank=True, choices=[('failure', 'Failure'), ('start', 'Start'), ('hang', 'Hang'), ('restart', 'Restart'), ('fallback', 'Fallback'), ('node', 'Node')], max_length=16),
        ),
        migrations.RunPython(carry_over, migrations.RunPython.noop),
        migrations.RemoveField(
            model_name='job',
            name='missed_save',
        ),
    ]
